/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The restore engine on a real userfaultfd, with sources that misbehave. */
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>

#include "halite/host/uffd.h"
#include "restore-daemon/engine/engine.h"
#include "tests/unit/fixture.h"

/* Reads from a real source, but spoils the results. */
struct flaky {
    struct halite_source source;
    struct halite_source *real;
    unsigned short random[3];
    bool erratic;                 /* Half of all reads fail or come back short. */
    _Atomic uint64_t dead_offset; /* If not 0, reads that cover it fail. */
};

static struct {
    struct guest *guest;
    int image, uffd;
    struct halite_reader *reader;
    uint64_t *addresses;
    struct flaky flaky;
    struct halite_engine *engine;
} t;

static void flaky_submit(struct halite_source *source, struct halite_read *read)
{
    struct halite_source *real = ((struct flaky *)source)->real;

    real->submit(real, read);
}

static struct halite_read *flaky_reap(struct halite_source *source)
{
    struct flaky *flaky = (struct flaky *)source;
    struct halite_read *read = flaky->real->reap(flaky->real);
    uint64_t dead = flaky->dead_offset;

    if (read && dead && dead - read->offset < read->length) {
        read->result = -EIO;
    } else if (read && flaky->erratic && nrand48(flaky->random) % 2) {
        read->result = nrand48(flaky->random) % 2 ? -EIO : read->result / 2;
        memset(read->buffer + MAX(read->result, 0), 0x55, read->length - MAX(read->result, 0));
    }
    return read;
}

static void prepare(unsigned seed, bool io_uring)
{
    struct halite_trace trace = { 0 };

    t.uffd = need_uffd();
    t.guest = guest_new(seed, (uint32_t[]){ 6000, 5, 1027, 0 });
    guest_fill(t.guest);
    for (int i = 0; i < 500; i++) {
        halite_trace_add(&trace, (struct halite_touch){ guest_random_page(t.guest), i % 2 }, &err);
    }
    t.image = guest_save(t.guest, NULL, &trace, 92);
    halite_trace_clear(&trace);
    cr_assert_ok(t.reader = halite_reader_open(t.image, 92, &err));

    guest_empty(t.guest);
    t.addresses = halite_ram_addresses(&t.guest->ram, &err);
    for (size_t i = 0; i < t.guest->machine->block_count; i++) {
        cr_assert_ok(
            halite_uffd_register(t.uffd, t.addresses[i],
                                 t.guest->machine->blocks[i].page_count * HALITE_PAGE_BYTES, &err));
    }
    t.flaky = (struct flaky){ .real = halite_source_new(t.image, 92, io_uring, &err) };
    cr_assert_ok(t.flaky.real);
    t.flaky.source =
        (struct halite_source){ flaky_submit, flaky_reap, NULL, t.flaky.real->ready_fd };
}

static void start(struct halite_engine_options options)
{
    struct halite_engine_job job = { t.reader, &t.flaky.source, t.uffd, t.addresses };

    cr_assert_ok(t.engine = halite_engine_start(&job, &options, &err));
}

static struct halite_engine_status status(void)
{
    struct halite_engine_status result;

    halite_engine_status(t.engine, &result, NULL);
    return result;
}

static void wait_for(enum halite_engine_state state)
{
    struct pollfd event = { halite_engine_event_fd(t.engine), POLLIN, 0 };

    while (status().state != state) {
        cr_assert_eq(poll(&event, 1, 60000), 1, "%s", status().error.message);
        halite_event_clear(event.fd);
    }
}

static void detach(void)
{
    halite_engine_free(TAKE(t.engine));
    halite_source_free(t.flaky.real);
    close(t.uffd);
}

static void clean_up(void)
{
    halite_reader_free(t.reader);
    close(t.image);
    free(t.addresses);
    guest_free(t.guest);
}

static void finish_and_check(void)
{
    halite_engine_hurry(t.engine);
    wait_for(HALITE_ENGINE_DONE);
    detach();
    guest_assert_right(t.guest);
    clean_up();
}

static bool is_resident(uint32_t page)
{
    unsigned char resident;

    cr_assert_eq(mincore(halite_ram_address(&t.guest->ram, page), HALITE_PAGE_BYTES, &resident), 0);
    return resident & 1;
}

static uint32_t block_of(uint32_t page)
{
    uint32_t block;

    cr_assert_ok(halite_reader_find(t.reader, page, &block, &err));
    return block;
}

static uint32_t page_in(uint32_t block)
{
    uint32_t page = 0;

    while (block_of(page) != block) {
        page++;
    }
    return page;
}

/* Returns its argument if every page that it read was right. */
static void *read_at_random(void *opaque)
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

static void start_readers(pthread_t threads[static 4])
{
    static char seeds[4];

    for (size_t i = 0; i < 4; i++) {
        cr_assert_eq(pthread_create(&threads[i], NULL, read_at_random, &seeds[i]), 0);
    }
}

static void join_readers(pthread_t threads[static 4])
{
    for (size_t i = 0; i < 4; i++) {
        void *result;

        pthread_join(threads[i], &result);
        cr_assert_not_null(result, "a reader saw a wrong page");
    }
}

static void stay_as_is(void)
{
}

Test(engine, restores_every_byte_under_faults_with_any_options)
{
    for (unsigned seed = 0; seed < 16; seed++) {
        pthread_t threads[4];

        prepare(seed, seed % 2);
        t.flaky.erratic = seed % 3 == 0;
        start((struct halite_engine_options){
            .fill = seed & 2,
            .readahead = seed & 4,
            .throttle = seed % 5,
            .record = seed & 8,
            .retry_ms = 60000,
            .demote = seed % 7 < 4 ? stay_as_is : NULL,
        });
        start_readers(threads);
        usleep(guest_random(t.guest, 20000));
        halite_engine_stop_recording(t.engine);
        join_readers(threads);
        finish_and_check();
    }
}

Test(engine, finishes_by_itself_and_reads_each_byte_once)
{
    prepare(1, true);
    start((struct halite_engine_options){ .fill = true, .throttle = true, .demote = stay_as_is });
    wait_for(HALITE_ENGINE_DONE);
    cr_assert_eq(status().stats.read_bytes, halite_reader_info(t.reader)->block_bytes);
    cr_assert_lt(status().stats.reads, halite_reader_info(t.reader)->block_count / 4);
    finish_and_check();
}

Test(engine, a_fault_installs_its_whole_block_and_no_other)
{
    prepare(2, true);
    start((struct halite_engine_options){ 0 });
    cr_assert(guest_page_is_right(t.guest, page_in(1)));
    while (status().stats.installed_blocks < 1) {
        usleep(200);
    }
    for (uint32_t page = 0; page < 6000; page++) {
        cr_assert_eq(is_resident(page), block_of(page) == 1, "page %u", page);
    }
    finish_and_check();
}

Test(engine, records_each_memory_block_that_is_touched)
{
    struct halite_trace touches = { 0 };
    struct halite_engine_status result;

    prepare(3, true);
    start((struct halite_engine_options){ .fill = true, .record = true });
    for (uint32_t page = 600; page; page -= 2) {
        cr_assert(guest_page_is_right(t.guest, page));
    }
    halite_engine_status(t.engine, &result, &touches);
    cr_assert(result.recording && !result.stats.installed_blocks);
    cr_assert_eq(touches.count, 300);
    cr_assert(touches.touches[1].page == 598 && touches.touches[1].cpu == (uint32_t)gettid());
    halite_trace_clear(&touches);
    finish_and_check();
}

Test(engine, another_takes_over_at_any_moment_and_keeps_what_the_guest_wrote)
{
    pthread_t threads[4];

    prepare(4, true);
    start((struct halite_engine_options){ 0 });
    uint32_t page = page_in(20);

    ++*halite_ram_address(&t.guest->ram, page);
    t.guest->expected[page * HALITE_PAGE_BYTES]++;
    start_readers(threads);
    for (int i = 0; i < 10; i++) {
        usleep(guest_random(t.guest, 2000));
        halite_engine_free(t.engine);
        start((struct halite_engine_options){ .fill = i % 2 });
        halite_uffd_wake(t.uffd, t.addresses[0], t.guest->machine->page_count * HALITE_PAGE_BYTES);
    }
    join_readers(threads);
    finish_and_check();
}

static void lose_block(uint32_t block)
{
    t.flaky.dead_offset = halite_reader_info(t.reader)->blocks[block].offset + 100;
    start((struct halite_engine_options){ .fill = true, .retry_ms = 20 });
    wait_for(HALITE_ENGINE_DAMAGED);
    while (status().stats.installed_blocks < halite_reader_info(t.reader)->block_count - 1) {
        usleep(200);
    }
    cr_assert_eq(status().stats.lost_blocks, 1);
}

Test(engine, a_bad_sector_loses_one_block_until_it_can_be_read_again)
{
    prepare(5, false);
    lose_block(30);
    cr_assert(strstr(status().error.message, "block 30"), "%s", status().error.message);
    t.flaky.dead_offset = 0;
    cr_assert(guest_page_is_right(t.guest, page_in(30)));
    finish_and_check();
}

static void *touch(void *page)
{
    return *(volatile uint8_t *)page ? page : NULL;
}

Test(engine, a_fault_on_a_damaged_block_is_fatal_and_gets_no_page)
{
    prepare(6, true);
    struct halite_block_info info = halite_reader_info(t.reader)->blocks[30];
    uint32_t page = page_in(30);
    pthread_t thread;

    cr_assert_eq(pwrite(t.image, "damage", 6, (off_t)(92 + info.offset + info.bytes / 2)), 6);
    start((struct halite_engine_options){ .fill = true });
    wait_for(HALITE_ENGINE_DAMAGED);
    pthread_create(&thread, NULL, touch, halite_ram_address(&t.guest->ram, page));
    wait_for(HALITE_ENGINE_FATAL);
    cr_assert(strstr(status().error.message, "checksum"), "%s", status().error.message);
    cr_assert_not(is_resident(page));
    detach();
    pthread_join(thread, NULL);
    clean_up();
}
