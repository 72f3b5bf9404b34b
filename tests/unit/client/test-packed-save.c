/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Saves that take the place of a restore, and copy the blocks that it has left packed. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "halite/capture/save.h"
#include "halite/convert/lineage.h"
#include "halite/host/populated.h"
#include "halite/read/load.h"
#include "halite/read/verify.h"
#include "restore-daemon/client/backend.h"
#include "restore-daemon/client/restore.h"
#include "tests/unit/fixture.h"

/* ThreadSanitizer needs few rounds to see a race, and is slow at each. */
#ifdef __SANITIZE_THREAD__
#define RAM_PAGES 1024u
#define ROUNDS(count) 1u
#else
#define RAM_PAGES 6000u
#define ROUNDS(count) (count)
#endif

static const uint32_t sizes[] = { RAM_PAGES, 16, MIN(RAM_PAGES / 2 + 3, 1027), 0 };

static struct {
    struct guest *guest;
    struct guest *instant; /* Expects what the guest had when the latest save began. */
    struct halite_restore *restore;
    struct halite_trace order;
} t;

static void ignore(void *opaque)
{
    (void)opaque;
}

static void complain(const char *message)
{
    fprintf(stderr, "%s\n", message);
    abort();
}

static struct halite_restore_status status(void)
{
    struct halite_restore_status result;

    halite_restore_status(t.restore, &result);
    return result;
}

/* Returns whether anything is left packed. */
static bool expect_save(void)
{
    int ready;

    while (!(ready = halite_restore_expect_save(t.restore, &err)) && !status().is_done) {
        usleep(200);
    }
    cr_assert_ok(ready >= 0);
    return ready;
}

/* Takes the image. */
static void restore(int image, enum halite_unpack unpack)
{
    struct halite_restore_options options = {
        .engine = { .fill = true, .throttle = true, .unpack = unpack },
        .huge_fill = true,
        .changed = ignore,
        .warn = complain,
        .fatal = complain,
    };
    bool try_eager;

    halite_restore_free(t.restore);
    guest_empty(t.guest);
    cr_assert_ok(t.restore = halite_restore_new(image, 0, &options, &try_eager, &err));
    halite_restore_expect_save(t.restore, &err);
    if (unpack == HALITE_UNPACK_ON_DEMAND) {
        halite_restore_forget_save(t.restore);
    }
    cr_assert_ok(
        halite_restore_start(t.restore, t.guest->mappings, (struct halite_cpu_threads){ 0 }, &err));
    close(image);
    while (unpack == HALITE_UNPACK_ON_DEMAND && !status().is_packed) {
        usleep(200);
    }
}

static void begin(unsigned seed, enum halite_unpack unpack, enum halite_order order)
{
    close(need_uffd());
    t.guest = guest_new(seed, sizes);
    t.instant = guest_new(seed, sizes);
    guest_fill(t.guest);
    restore(guest_save(t.guest, &(struct halite_pack_options){ .order = order }, NULL, 0), unpack);
}

/* The restore must still bring in all that the guest has not touched. */
static void end(void)
{
    for (int i = 0; i < 300; i++) {
        cr_assert(guest_page_is_right(t.guest, guest_random_page(t.guest)));
    }
    halite_restore_hurry(t.restore);
    while (!status().is_done) {
        usleep(200);
    }
    guest_assert_right(t.guest);
    halite_restore_free(TAKE(t.restore));
    halite_trace_clear(&t.order);
    guest_free(t.guest);
    guest_free(t.instant);
}

/* Some pages become zero, which a save does not give back. */
static void write_page(uint32_t page)
{
    uint8_t *expected = t.guest->expected + page * HALITE_PAGE_BYTES;

    cr_assert(guest_page_is_right(t.guest, page), "page %u is wrong", page);
    if (guest_random(t.guest, 2)) {
        memset(expected, 0, HALITE_PAGE_BYTES);
    } else {
        expected[guest_random(t.guest, HALITE_PAGE_BYTES)]++;
    }
    memcpy(halite_ram_address(&t.guest->ram, page), expected, HALITE_PAGE_BYTES);
}

static void work(unsigned pages)
{
    while (pages--) {
        write_page(guest_random_page(t.guest));
    }
}

/* NULL if the restore has nothing packed. */
static struct halite_save *try_save(int fd, struct halite_save_request request)
{
    if (!expect_save() || !(request.restore = halite_restore_suspend(t.restore))) {
        return NULL;
    }
    memcpy(t.instant->expected, t.guest->expected,
           t.guest->machine->page_count * HALITE_PAGE_BYTES);
    request.ram = t.guest->ram;
    request.uffd = -1;
    request.fd = fd;
    request.known_order = &t.order;
    struct halite_save *save = halite_save_start(&request, &err);

    cr_assert_ok(save);
    halite_save_guest_runs(save);
    return save;
}

static struct halite_save *start_save(int fd, struct halite_save_request request)
{
    struct halite_save *save = try_save(fd, request);

    cr_assert(save, "nothing is packed");
    return save;
}

static bool finish(struct halite_save *save)
{
    struct halite_trace order = { 0 };

    halite_save_hurry(save);
    bool good = halite_save_wait(save, &order, &err);

    if (good) {
        halite_trace_take(&t.order, &order);
    }
    halite_trace_clear(&order);
    return good;
}

static void assert_has_instant(int fd)
{
    AUTO(halite_reader) *reader = halite_reader_open_file(fd, 0, &err);

    cr_assert_ok(reader && halite_verify(reader, NULL, &err));
    cr_assert_ok(guest_load(t.instant, fd, 0));
    guest_assert_right(t.instant);
}

/* Frees the save, and returns how many pages it copied. */
static uint64_t finish_and_check(struct halite_save *taken, int fd)
{
    AUTO(halite_save) *save = taken;

    cr_assert_ok(finish(save));
    assert_has_instant(fd);
    struct halite_pack_stats stats = halite_save_stats(save).pack;

    cr_assert_eq(stats.done_pages, stats.total_pages);
    return stats.reused_pages;
}

Test(packed_save, copies_what_the_guest_has_not_touched_and_leaves_it_packed)
{
    AUTO_CLOSE int fd = new_file();

    begin(1, HALITE_UNPACK_ON_DEMAND, HALITE_ORDER_PHYSICAL);
    work(5);
    uint64_t reused =
        finish_and_check(start_save(fd, (struct halite_save_request){ .guest_stopped = true }), fd);

    cr_assert_gt(reused, status().stored_pages / 2);
    cr_assert(status().stats.installed_pages <= status().stored_pages - reused);
    end();
}

Test(packed_save, holds_the_instant_while_the_guest_writes_to_packed_memory)
{
    for (unsigned seed = 0; seed < ROUNDS(8); seed++) {
        begin(seed, HALITE_UNPACK_ON_DEMAND,
              seed % 2 ? HALITE_ORDER_RANDOM : HALITE_ORDER_PHYSICAL);
        for (uint32_t round = 0; round < 3; round++) {
            AUTO_CLOSE int fd = new_file();
            struct halite_save_request request = {
                .guest_stopped = seed == 7,
                .trace_ms = seed % 4 < 2 ? 60000 : 0,
                .pack.layout.memory_block_bytes = HALITE_PAGE_BYTES << round,
            };

            work(5);
            struct halite_save *save = start_save(fd, request);

            work(5);
            halite_save_hurry(save);
            for (unsigned i = 0; i < 10 && !halite_save_is_over(save); i++) {
                usleep(guest_random(t.guest, 2000));
                work(1);
            }
            cr_assert_gt(finish_and_check(save, fd), 0);
        }
        end();
    }
}

/* As a worker of halited does for a fault, before QEMU's engine reads that block again. */
Test(packed_save, a_page_that_another_engine_placed_is_not_taken_from_its_block)
{
    AUTO_CLOSE int fd = new_file();

    begin(7, HALITE_UNPACK_ON_DEMAND, HALITE_ORDER_PHYSICAL);
    for (uint32_t page = 100; page < RAM_PAGES / 2; page += 300) {
        uint8_t *expected = t.guest->expected + page * HALITE_PAGE_BYTES;

        expected[7]++;
        cr_assert_ok(halite_uffd_fill(t.restore->ram.uffd,
                                      (uintptr_t)halite_ram_address(&t.guest->ram, page), expected,
                                      HALITE_PAGE_BYTES, &err));
    }
    cr_assert_gt(finish_and_check(start_save(fd, (struct halite_save_request){ 0 }), fd), 0);
    end();
}

static void suspend_and_resume(void)
{
    const struct halite_suspended_restore *suspended = halite_restore_suspend(t.restore);

    cr_assert(suspended);
    suspended->resume(suspended->opaque);
}

/* Then the kernel cannot be asked which pages are present. With fewer, poll() would refuse. */
static void allow_few_files(bool few)
{
    struct rlimit limit;

    cr_assert_eq(getrlimit(RLIMIT_NOFILE, &limit), 0);
    limit.rlim_cur = few ? 3 : limit.rlim_max;
    cr_assert_eq(setrlimit(RLIMIT_NOFILE, &limit), 0);
}

Test(packed_save, loses_nothing_if_it_cannot_see_which_pages_the_guest_has)
{
    begin(8, HALITE_UNPACK_ON_DEMAND, HALITE_ORDER_PHYSICAL);
    allow_few_files(true);
    expect_save();
    allow_few_files(false);
    end();
}

Test(packed_save, knows_what_the_guest_wrote_before_the_pause_without_scanning_ram_again)
{
    AUTO_CLOSE int fd = new_file();

    begin(9, HALITE_UNPACK_ON_DEMAND, HALITE_ORDER_RANDOM);
    cr_assert(expect_save());
    work(10);
    allow_few_files(true);
    suspend_and_resume();
    allow_few_files(false);
    cr_assert_gt(finish_and_check(start_save(fd, (struct halite_save_request){ 0 }), fd), 0);
    end();
}

Test(packed_save, a_discarded_page_is_saved_as_zero)
{
    AUTO_CLOSE int fd = new_file();

    begin(2, HALITE_UNPACK_ON_DEMAND, HALITE_ORDER_PHYSICAL);
    cr_assert(expect_save());
    for (uint32_t page = 100; page < RAM_PAGES / 2; page += 300) {
        cr_assert(halite_restore_discard(t.restore, halite_ram_address(&t.guest->ram, page),
                                         8 * HALITE_PAGE_BYTES));
        memset(t.guest->expected + page * HALITE_PAGE_BYTES, 0, 8 * HALITE_PAGE_BYTES);
    }
    cr_assert_gt(finish_and_check(start_save(fd, (struct halite_save_request){ 0 }), fd), 0);
    end();
}

/* In random order no frame is complete before the end, so what is unpacked in idle time is staged.
 */
Test(packed_save, has_the_pages_that_were_unpacked_in_idle_time)
{
    for (unsigned seed = 0, saved = 0; saved < ROUNDS(3); seed++) {
        AUTO_CLOSE int fd = new_file();

        begin(seed, HALITE_UNPACK_WHEN_IDLE, HALITE_ORDER_RANDOM);
        expect_save();
        uint64_t before = status().stats.installed_blocks;

        while (status().stats.installed_blocks == before && !status().is_done) {
            halite_restore_forget_save(t.restore);
            usleep(1000);
            expect_save();
        }
        work(5);
        struct halite_save *save = try_save(fd, (struct halite_save_request){ 0 });

        saved += save && finish_and_check(save, fd);
        halite_restore_forget_save(t.restore);
        end();
    }
}

Test(packed_save, leaves_the_guest_as_it_was_if_it_fails_or_is_cancelled)
{
    AUTO_CLOSE int full = open("/dev/full", O_WRONLY | O_CLOEXEC), fd = new_file();
    int ends[2];

    begin(3, HALITE_UNPACK_ON_DEMAND, HALITE_ORDER_PHYSICAL);
    work(10);
    AUTO(halite_save) *failing = start_save(full, (struct halite_save_request){ 0 });

    cr_assert(!finish(failing) && err.os_errno == ENOSPC);
    cr_assert_eq(pipe(ends), 0);
    AUTO(halite_save) *stalled = start_save(ends[1], (struct halite_save_request){ 0 });

    work(10);
    halite_save_cancel(stalled);
    cr_assert(!finish(stalled) && err.code == HALITE_CANCELLED);
    close(ends[0]);
    close(ends[1]);

    struct halite_save_request bad = { .ram = t.guest->ram, .pack.layout.memory_block_bytes = 3 };

    cr_assert((bad.restore = halite_restore_suspend(t.restore)) && !halite_save_start(&bad, &err));
    cr_assert_gt(finish_and_check(start_save(fd, (struct halite_save_request){ 0 }), fd), 0);
    end();
}

Test(packed_save, what_a_trace_names_is_stored_first_even_if_it_was_packed)
{
    AUTO_CLOSE int fd = new_file();
    uint32_t page = RAM_PAGES * 5 / 6, block;

    begin(4, HALITE_UNPACK_ON_DEMAND, HALITE_ORDER_PHYSICAL);
    while (halite_page_is_zero(t.guest->expected + page * HALITE_PAGE_BYTES)) {
        page++;
    }
    cr_assert_ok(halite_trace_add(&t.order, (struct halite_touch){ page, 0 }, &err));
    finish_and_check(start_save(fd, (struct halite_save_request){ .guest_stopped = true }), fd);
    AUTO(halite_reader) *reader = halite_reader_open_file(fd, 0, &err);

    cr_assert_ok(reader && halite_reader_find(reader, page, &block, &err));
    cr_assert_eq(block, 0);
    cr_assert_eq(halite_reader_info(reader)->blocks[0].origin.kind, HALITE_ORIGIN_ACCESS);
    end();
}

Test(packed_save, an_incremental_save_has_the_hashes_of_packed_pages)
{
    AUTO_CLOSE int first = new_file(), second = new_file(), hashes_fd = new_file();
    struct halite_increment increment = { hashes_fd, -1 };
    struct halite_save_request request = { .increment = &increment };

    begin(5, HALITE_UNPACK_ON_DEMAND, HALITE_ORDER_PHYSICAL);
    uint64_t reused = finish_and_check(start_save(first, request), first);

    increment.parent_fd = first;
    lseek(first, 0, SEEK_SET);
    AUTO(halite_save) *save = start_save(second, request);

    cr_assert_ok(finish(save));
    cr_assert_gt(reused, status().stored_pages / 2);
    cr_assert_eq(halite_save_stats(save).pack.borrowed_pages, status().stored_pages);
    cr_assert(status().stats.installed_pages <= status().stored_pages - reused);
    end();
}

static uint64_t present_pages(void)
{
    AUTO_FREE uint64_t *present = halite_bitmap_new(t.guest->machine->page_count, &err);
    uint64_t count = 0;

    halite_ram_find_populated(&t.guest->ram, present);
    for (uint32_t page = 0; page < t.guest->machine->page_count; page++) {
        count += bit_test(present, page);
    }
    return count;
}

static void assert_child_has_instant(int fd, const char *parent_path)
{
    AUTO(halite_reader) *reader = halite_reader_open_file(fd, 0, &err);

    cr_assert_ok(reader && halite_lineage_attach(reader, parent_path, &err));
    AUTO(halite_loader) *loader = halite_loader_from_reader(reader, &err);
    struct halite_installer installer = halite_ram_installer(&t.instant->ram);
    struct halite_trace trace = { 0 };

    guest_empty(t.instant);
    cr_assert_ok(halite_verify(reader, NULL, &err) &&
                 halite_loader_run(loader, &installer, &trace, &err));
    halite_trace_clear(&trace);
    guest_assert_right(t.instant);
}

/* The blocks of the image that it is restored from are not those of its parent. */
Test(packed_save, an_incremental_save_leaves_packed_what_it_can_borrow_only_part_of)
{
    char directory[] = "/var/tmp/halite-test-XXXXXX", path[sizeof(directory) + 8];

    begin(5, HALITE_UNPACK_ON_DEMAND, HALITE_ORDER_PHYSICAL);
    cr_assert(mkdtemp(directory));
    snprintf(path, sizeof(path), "%s/parent", directory);
    AUTO_CLOSE int first = open(path, O_CREAT | O_RDWR | O_CLOEXEC, 0600);
    AUTO_CLOSE int second = new_file(), hashes_fd = new_file();
    struct halite_increment increment = { hashes_fd, -1 };
    struct halite_save_request request = { .increment = &increment };

    finish_and_check(start_save(first, request), first);
    work(RAM_PAGES / 100);
    guest_assert_right(t.guest); /* guest_save() takes only the pages that are present. */
    restore(
        guest_save(t.guest, &(struct halite_pack_options){ .order = HALITE_ORDER_RANDOM }, NULL, 0),
        HALITE_UNPACK_ON_DEMAND);
    cr_assert(expect_save());
    suspend_and_resume();
    uint64_t before = present_pages();

    increment.parent_fd = first;
    lseek(first, 0, SEEK_SET);
    AUTO(halite_save) *save = start_save(second, request);

    cr_assert_ok(finish(save));
    struct halite_pack_stats stats = halite_save_stats(save).pack;

    cr_assert_lt(present_pages(), before + status().stored_pages / 8);
    cr_assert(stats.borrowed_pages && stats.reused_pages);
    cr_assert_eq(stats.done_pages, stats.total_pages);
    assert_child_has_instant(second, path);
    cr_assert(unlink(path) == 0 && rmdir(directory) == 0);
    end();
}

Test(packed_save, a_larger_block_size_does_not_unpack_everything)
{
    AUTO_CLOSE int fd = new_file();
    struct halite_save_request request = { .pack.layout.locality_block_bytes = MIB };

    begin(10, HALITE_UNPACK_ON_DEMAND, HALITE_ORDER_PHYSICAL);
    cr_assert_gt(finish_and_check(start_save(fd, request), fd), status().stored_pages * 3 / 4);
    end();
}

Test(packed_save, blocks_do_not_multiply_over_many_cycles)
{
    begin(6, HALITE_UNPACK_ON_DEMAND, HALITE_ORDER_PHYSICAL);
    uint32_t blocks = status().block_count;

    for (unsigned cycle = 0; cycle < ROUNDS(40); cycle++) {
        int fd = new_file();

        work(2);
        finish_and_check(start_save(fd, (struct halite_save_request){ .guest_stopped = true }), fd);
        restore(fd, HALITE_UNPACK_ON_DEMAND);
    }
    cr_assert(status().block_count <= blocks + blocks / 10);
    end();
}
