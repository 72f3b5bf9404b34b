/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Lazy saves of real memory, through a real userfaultfd, with threads for vCPUs. */
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#include "halite/capture/save.h"
#include "halite/host/collapse.h"
#include "halite/host/populated.h"
#include "tests/unit/fixture.h"

enum {
    CPU_COUNT = 2
};

/* Each vCPU has every other page to itself, so they share memory blocks but no bytes. */
struct vcpu {
    pthread_t thread;
    struct guest *guest;
    uint8_t *flipped; /* By page: whether its first byte is now inverted. */
    uint32_t index;
    atomic_bool *stop;
    atomic_uint writes;
    bool saw_wrong_page;
};

struct running {
    struct vcpu vcpus[CPU_COUNT];
    atomic_bool stop;
    uint8_t *flipped;
};

static bool has_right_bytes(const struct guest *guest, uint32_t page, uint8_t flipped)
{
    const uint8_t *bytes = halite_ram_address(&guest->ram, page);
    const uint8_t *expected = guest->expected + page * HALITE_PAGE_BYTES;

    return bytes[0] == (expected[0] ^ flipped) &&
           memcmp(bytes + 1, expected + 1, HALITE_PAGE_BYTES - 1) == 0;
}

static void *run_vcpu(void *opaque)
{
    struct vcpu *vcpu = opaque;
    unsigned short random[3] = { 0, (unsigned short)vcpu->index, 9 };

    while (!*vcpu->stop) {
        uint32_t page = (uint32_t)nrand48(random) % vcpu->guest->machine->page_count;

        if (page % CPU_COUNT == vcpu->index &&
            halite_machine_block_of(vcpu->guest->machine, page)) {
            vcpu->saw_wrong_page |= !has_right_bytes(vcpu->guest, page, vcpu->flipped[page]);
            *halite_ram_address(&vcpu->guest->ram, page) ^= 0xff;
            vcpu->flipped[page] ^= 0xff;
            vcpu->writes++;
        }
    }
    return NULL;
}

static void run_guest(struct running *running, struct guest *guest, unsigned writes)
{
    running->stop = false;
    running->flipped = calloc(guest->machine->page_count, 1);
    for (uint32_t i = 0; i < CPU_COUNT; i++) {
        struct vcpu *vcpu = &running->vcpus[i];

        *vcpu = (struct vcpu){
            .guest = guest, .flipped = running->flipped, .index = i, .stop = &running->stop
        };
        cr_assert_eq(pthread_create(&vcpu->thread, NULL, run_vcpu, vcpu), 0);
    }
    while (running->vcpus[0].writes < writes || running->vcpus[1].writes < writes) {
        usleep(200);
    }
}

/* Asserts that the guest saw, and now has, exactly its own memory. */
static void stop_guest(struct running *running, const struct guest *guest)
{
    running->stop = true;
    for (size_t i = 0; i < CPU_COUNT; i++) {
        pthread_join(running->vcpus[i].thread, NULL);
        cr_assert_not(running->vcpus[i].saw_wrong_page);
    }
    for (uint32_t page = 0; page < guest->machine->page_count; page++) {
        if (halite_machine_block_of(guest->machine, page) &&
            !has_right_bytes(guest, page, running->flipped[page])) {
            cr_assert_fail("page %u is wrong after the save", page);
        }
    }
    free(running->flipped);
}

static struct guest *filled_guest(unsigned seed)
{
    struct guest *guest = guest_new(seed, (uint32_t[]){ 6000, 16, 1027, 0 });

    guest_fill(guest);
    return guest;
}

/* It starts part of the way into its file. */
static struct guest *shared_guest(unsigned seed)
{
    struct guest *guest = guest_new(seed, (uint32_t[]){ 6000, 16, 1027, 0 });

    guest_share(guest);
    guest_fill(guest);
    return guest;
}

static struct halite_save *start(struct guest *guest, int uffd, int fd, uint32_t trace_ms)
{
    struct halite_save_request request = {
        .ram = guest->ram,
        .uffd = uffd,
        .fd = fd,
        .pack.layout.memory_block_bytes = HALITE_PAGE_BYTES << guest_random(guest, 4),
        .trace_ms = trace_ms,
        .throttle = true,
    };
    struct halite_save *save = halite_save_start(&request, &err);

    cr_assert_ok(save);
    halite_save_guest_runs(save);
    return save;
}

static bool finish(struct halite_save *save)
{
    struct halite_trace traced = { 0 };
    bool good = halite_save_wait(save, &traced, &err);

    halite_trace_clear(&traced);
    return good;
}

Test(save, holds_the_instant_while_the_guest_writes)
{
    for (unsigned seed = 0; seed < 10; seed++) {
        AUTO_CLOSE int uffd = need_uffd();
        AUTO_CLOSE int fd = new_file();
        AUTO(guest) *guest = seed < 6 ? filled_guest(seed) : shared_guest(seed);
        AUTO(halite_save) *save = start(guest, uffd, fd, seed % 2 ? 60000 : 0);
        struct running running;

        run_guest(&running, guest, seed * 100);
        cr_assert(!(seed % 2) || halite_save_stats(save).faults.count > 0);
        halite_save_hurry(save);
        cr_assert_ok(finish(save));
        stop_guest(&running, guest);
        cr_assert_ok(guest_load(guest, fd, 0));
        guest_assert_right(guest);
    }
}

Test(save, gives_all_memory_back_when_cancelled_on_a_stalled_pipe)
{
    for (unsigned seed = 0; seed < 4; seed++) {
        AUTO_CLOSE int uffd = need_uffd();
        AUTO(guest) *guest = filled_guest(seed);
        struct running running;
        int ends[2];

        cr_assert_eq(pipe(ends), 0);
        AUTO(halite_save) *save = start(guest, uffd, ends[1], seed);

        run_guest(&running, guest, seed * 500);
        halite_save_cancel(save);
        cr_assert(!finish(save) && err.code == HALITE_CANCELLED);
        stop_guest(&running, guest);
        cr_assert_not(fcntl(ends[1], F_GETFL) & O_NONBLOCK);
        close(ends[0]);
        close(ends[1]);
    }
}

Test(save, gives_all_memory_back_when_the_disk_is_full)
{
    AUTO_CLOSE int uffd = need_uffd();
    AUTO_CLOSE int fd = open("/dev/full", O_WRONLY | O_CLOEXEC);
    AUTO(guest) *guest = filled_guest(1);
    AUTO(halite_save) *save = start(guest, uffd, fd, 0);
    struct running running;

    run_guest(&running, guest, 100);
    cr_assert(!finish(save) && err.os_errno == ENOSPC);
    stop_guest(&running, guest);
}

Test(save, traces_first_touches_in_order_without_saving)
{
    AUTO_CLOSE int uffd = need_uffd();
    AUTO(guest) *guest = filled_guest(2);
    AUTO(halite_save) *save = start(guest, uffd, -1, 60000);
    const uint32_t pages[] = { 4000, 16, 5999, 16, 800 }, firsts[] = { 4000, 16, 5999, 800 };
    struct halite_trace traced = { 0 };

    for (size_t i = 0; i < ARRAY_COUNT(pages); i++) {
        cr_assert(guest_page_is_right(guest, pages[i]));
    }
    while (halite_save_stats(save).faults.count < ARRAY_COUNT(firsts)) {
        usleep(200);
    }
    halite_save_hurry(save);
    cr_assert_ok(halite_save_wait(save, &traced, &err));
    cr_assert_eq(traced.count, ARRAY_COUNT(firsts));
    for (size_t i = 0; i < traced.count; i++) {
        cr_assert_eq(traced.touches[i].page, firsts[i]);
    }
    halite_trace_clear(&traced);
    guest_assert_right(guest);
}

Test(save, gives_back_a_huge_page_with_what_the_guest_wrote_meanwhile)
{
    AUTO_CLOSE int uffd = need_uffd();
    AUTO_CLOSE int fd = new_file();
    AUTO(guest) *guest = filled_guest(4);
    uint8_t *frame = guest->mappings[0].host;

    halite_mover_free(need_mover(uffd, true));
    need_huge_page(frame);
    AUTO(halite_save) *save = start(guest, uffd, fd, 60000);

    for (uint32_t page = 0; page < HALITE_HUGE_PAGES; page += 3) {
        frame[page * HALITE_PAGE_BYTES]++;
        guest->expected[page * HALITE_PAGE_BYTES]++;
    }
    halite_save_hurry(save);
    cr_assert_ok(finish(save));
    cr_assert(frame_is_huge(frame));
    guest_assert_right(guest);
}

Test(save, populates_nothing)
{
    AUTO_CLOSE int uffd = need_uffd();
    AUTO_CLOSE int fd = new_file();
    AUTO(guest) *guest = guest_new(3, (uint32_t[]){ 4096, 0 });
    uint64_t populated[4096 / 64] = { 0 }, expected[4096 / 64] = { 0 };

    madvise(guest->mappings[0].host, 4096 * HALITE_PAGE_BYTES, MADV_NOHUGEPAGE);
    *halite_ram_address(&guest->ram, 3000) = 1;
    bit_set(expected, 3000);
    AUTO(halite_save) *save = start(guest, uffd, fd, 0);

    cr_assert_ok(finish(save));
    AUTO_FREE uint64_t *sparse = halite_save_sparse_chunks(save);
    AUTO(halite_collapse) *collapse = halite_collapse_new(&guest->ram, NULL, &err);

    halite_collapse_add(collapse, sparse);
    cr_assert_ok(halite_collapse_run(collapse, (struct halite_cpu_threads){ 0 }, &err));
    halite_ram_find_populated(&guest->ram, populated);
    cr_assert_arr_eq(populated, expected, sizeof(expected));
}
