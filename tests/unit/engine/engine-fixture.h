/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* An engine on a real userfaultfd, with a source that can misbehave. */
#ifndef HALITE_ENGINE_FIXTURE_H
#define HALITE_ENGINE_FIXTURE_H

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>

#include "halite/host/uffd.h"
#include "restore-daemon/engine/engine.h"
#include "restore-daemon/engine/stage.h"
#include "tests/unit/fixture.h"

/* Reads from a real source, but spoils the results. */
struct flaky {
    struct halite_source source;
    struct halite_source *real;
    bool erratic;                 /* Half of all reads fail or come back short. */
    _Atomic uint64_t dead_offset; /* If not 0, reads that cover it fail, */
    atomic_bool hangs;            /* or else hang for as long as this is set. */
    atomic_uint dead_reads;
    _Atomic uint64_t reads, read_bytes;
};

static struct {
    struct guest *guest;
    int image, uffd;
    struct halite_reader *reader;
    uint64_t *addresses;
    struct flaky *flaky;
    bool io_uring; /* Goes past the flaky source. */
    struct halite_stage *stage;
    struct halite_engine *engine;
} t;

static inline ssize_t flaky_read(struct halite_source *source, void *buffer, size_t length,
                                 uint64_t offset, struct halite_error *error)
{
    struct flaky *flaky = (struct flaky *)source;
    uint64_t dead = flaky->dead_offset,
             chance = (flaky->reads++ + 1) * UINT64_C(0x9e3779b97f4a7c15) >> 62;
    bool is_dead = dead && dead - offset < length;

    memset(buffer, 0x55, length);
    flaky->dead_reads += is_dead;
    while (is_dead && flaky->hangs) {
        usleep(200);
    }
    if (is_dead || (flaky->erratic && chance == 0)) {
        halite_error_set_errno(error, EIO, "injected");
        return -1;
    }
    ssize_t count = flaky->real->read(
        flaky->real, buffer, flaky->erratic && chance == 1 ? length / 2 : length, offset, error);

    flaky->read_bytes += MAX(count, 0);
    return count;
}

/* Opens the image of t.guest, and registers its emptied RAM. */
static inline void arm(void)
{
    cr_assert_ok(t.reader = halite_reader_open_file(t.image, 92, &err));
    guest_empty(t.guest);
    t.addresses = halite_ram_addresses(&t.guest->ram, &err);
    for (size_t i = 0; i < t.guest->machine->block_count; i++) {
        cr_assert_ok(
            halite_uffd_register(t.uffd, t.addresses[i],
                                 t.guest->machine->blocks[i].page_count * HALITE_PAGE_BYTES, &err));
    }
    cr_assert_ok(t.flaky = halite_alloc(1, sizeof(*t.flaky), &err));
    cr_assert_ok(t.flaky->real = halite_source_from_file(t.image, 92, 0, &err));
    t.flaky->source.read = flaky_read;
    t.flaky->source.fd = -1;
}

static inline void prepare(unsigned seed, bool io_uring)
{
    struct halite_trace trace = { 0 };

    t.uffd = need_uffd();
    t.io_uring = io_uring;
    t.guest = guest_new(seed, (uint32_t[]){ 6000, 5, 1027, 0 });
    guest_fill(t.guest);
    for (int i = 0; i < 500; i++) {
        halite_trace_add(&trace, (struct halite_touch){ guest_random_page(t.guest), i % 2 }, &err);
    }
    t.image = guest_save(t.guest, NULL, &trace, 92);
    halite_trace_clear(&trace);
    arm();
}

static inline struct halite_uffd_ram registered_ram(void)
{
    return (struct halite_uffd_ram){ halite_reader_machine(t.reader), t.addresses, t.uffd };
}

/* NULL on a host that cannot move pages. */
static inline struct halite_stage *new_stage(void)
{
    return t.stage = halite_stage_new(t.guest->ram, registered_ram(), &err);
}

static inline void start(struct halite_engine_options options)
{
    struct halite_queue *queue =
        halite_queue_new(t.io_uring ? t.flaky->real : &t.flaky->source, true, &err);

    halite_idle_time_init(&options.idle, (struct halite_cpu_threads){ 0 }, 0);
    cr_assert_ok(queue && (t.engine = halite_engine_start(t.reader, queue, registered_ram(),
                                                          &options, &err)));
}

static inline struct halite_engine_status status(void)
{
    struct halite_engine_status result;

    halite_engine_status(t.engine, &result, NULL);
    return result;
}

static inline void wait_for(enum halite_engine_state state)
{
    struct pollfd event = { halite_engine_event_fd(t.engine), POLLIN, 0 };

    while (status().state != state) {
        cr_assert_eq(poll(&event, 1, 60000), 1, "%s", status().error.message);
        halite_event_clear(event.fd);
    }
}

/* The tests' own time limit is the deadline. */
#define wait_until(condition)                                                                      \
    do {                                                                                           \
        while (!(condition)) {                                                                     \
            usleep(200);                                                                           \
        }                                                                                          \
    } while (0)

static inline void detach(void)
{
    halite_engine_free(TAKE(t.engine));
    halite_stage_free(TAKE(t.stage));
    t.flaky->hangs = false;
    wait_until(!t.flaky->source.other_references && !t.flaky->real->other_references);
    halite_source_free(t.flaky->real);
    halite_source_free(&t.flaky->source);
    close(t.uffd);
}

static inline void clean_up(void)
{
    halite_reader_free(t.reader);
    close(t.image);
    free(t.addresses);
    guest_free(t.guest);
}

static inline void finish_and_check(void)
{
    halite_engine_hurry(t.engine);
    wait_for(HALITE_ENGINE_DONE);
    detach();
    guest_assert_right(t.guest);
    clean_up();
}

static inline bool is_resident(uint32_t page)
{
    unsigned char resident;

    cr_assert_eq(mincore(halite_ram_address(&t.guest->ram, page), HALITE_PAGE_BYTES, &resident), 0);
    return resident & 1;
}

static inline uint32_t block_of(uint32_t page)
{
    uint32_t block;

    cr_assert_ok(halite_reader_find(t.reader, page, &block, &err));
    return block;
}

static inline uint32_t page_in(uint32_t block)
{
    uint32_t page = 0;

    while (block_of(page) != block) {
        page++;
    }
    return page;
}

/* Returns its argument if every page that it read was right. */
static inline void *read_at_random(void *opaque)
{
    unsigned short random[3] = { 0, (unsigned short)(uintptr_t)opaque, 0 };

    for (int i = 0; i < 1500; i++) {
        uint32_t page = (uint32_t)nrand48(random) % t.guest->machine->page_count;

        if (halite_machine_block_of(t.guest->machine, page) &&
            !guest_page_is_right(t.guest, page)) {
            return NULL;
        }
    }
    return opaque;
}

static inline void start_readers(pthread_t threads[static 4])
{
    static char seeds[4];

    for (size_t i = 0; i < 4; i++) {
        cr_assert_eq(pthread_create(&threads[i], NULL, read_at_random, &seeds[i]), 0);
    }
}

static inline void join_readers(pthread_t threads[static 4])
{
    for (size_t i = 0; i < 4; i++) {
        void *result;

        pthread_join(threads[i], &result);
        cr_assert_not_null(result, "a reader saw a wrong page");
    }
}

static inline void *touch(void *page)
{
    return *(volatile uint8_t *)page ? page : NULL;
}

static inline pthread_t start_touching(uint32_t page)
{
    pthread_t thread;

    cr_assert_eq(pthread_create(&thread, NULL, touch, halite_ram_address(&t.guest->ram, page)), 0);
    return thread;
}

/* Its page map has two parts, and the first is too far from the end to come with the directory. */
static inline void prepare_large_map(void)
{
    struct halite_pack_options options = {
        .layout = { .memory_block_bytes = HALITE_PAGE_BYTES, .locality_block_bytes = 4 * KIB },
        .order = HALITE_ORDER_RANDOM,
        .keep_duplicates = true,
    };
    struct halite_place place;

    t.uffd = need_uffd();
    t.guest = guest_new(10, (uint32_t[]){ HALITE_MAP_PART_PAGES + 8000, 0 });
    for (uint32_t page = 0; page < t.guest->machine->page_count; page++) {
        *halite_ram_address(&t.guest->ram, page) = t.guest->expected[page * HALITE_PAGE_BYTES] = 1;
    }
    t.image = guest_save(t.guest, &options, NULL, 92);
    arm();
    cr_assert_ok(halite_lookup_find(halite_reader_lookup(t.reader), 0, &place, &err));
    cr_assert_eq(place.kind, HALITE_PLACE_UNKNOWN);
}

#endif
