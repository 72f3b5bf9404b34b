/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A whole lazy restore without the daemon: the lease, detaching, and the order that it learns. */
#include <fcntl.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "restore-daemon/client/fault-relay.h"
#include "restore-daemon/client/restore.h"
#include "tests/unit/fixture.h"

static sem_t changed;

static void note_change(void *opaque)
{
    sem_post(opaque);
}

static void complain(const char *message)
{
    fprintf(stderr, "%s\n", message);
    abort();
}

static int reopen(int fd, int flags)
{
    char path[32];

    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    return open(path, flags | O_CLOEXEC);
}

static struct halite_restore *open_restore(int fd, uint32_t record_ms, bool *try_eager)
{
    struct halite_restore_options options = {
        .io_uring = true,
        .require_safety = true,
        .record_ms = record_ms,
        .limits_recording = true,
        .changed = note_change,
        .warn = complain,
        .fatal = complain,
        .opaque = &changed,
    };

    close(need_uffd());
    sem_init(&changed, 0, 0);
    return halite_restore_new(fd, 0, &options, try_eager, &err);
}

/* Returns the only description of the image, which is read-only, as a lease needs. */
static int save_and_scribble(struct guest *guest)
{
    guest_fill(guest);
    AUTO_CLOSE int fd = guest_save(guest, NULL, NULL, 0);

    memset(guest->mappings[0].host, 0xee, 100 * HALITE_PAGE_BYTES);
    return reopen(fd, O_RDONLY);
}

static void wait_until_done(struct halite_restore *restore)
{
    struct halite_restore_status status;

    sem_wait(&changed);
    halite_restore_status(restore, &status);
    cr_assert(status.is_done);
    cr_assert_eq(status.stats.installed_blocks, status.block_count);
}

Test(restore, brings_in_the_rest_before_a_writer_truncates_the_image)
{
    AUTO(guest) *guest = guest_new(1, (uint32_t[]){ 4000, 3, 0 });
    AUTO_CLOSE int fd = save_and_scribble(guest);
    bool try_eager;
    AUTO(halite_restore) *restore = open_restore(fd, 0, &try_eager);

    cr_assert_ok(restore && halite_restore_start(restore, guest->mappings,
                                                 (struct halite_cpu_threads){ 0 }, &err));
    cr_assert(guest_page_is_right(guest, 0));
    AUTO_CLOSE int writer = reopen(fd, O_WRONLY | O_TRUNC);

    cr_assert(writer >= 0 && lseek(writer, 0, SEEK_END) == 0);
    wait_until_done(restore);
    guest_assert_right(guest);
}

Test(restore, will_not_depend_on_a_file_that_is_open_for_writing)
{
    AUTO(guest) *guest = guest_new(2, (uint32_t[]){ 200, 0 });
    AUTO_CLOSE int fd = save_and_scribble(guest);
    AUTO_CLOSE int writer = reopen(fd, O_WRONLY);
    bool try_eager;

    cr_assert(writer >= 0 && !open_restore(fd, 0, &try_eager) && try_eager);
    cr_assert(strstr(err.message, "open for writing"), "%s", err.message);
}

Test(restore, learns_the_order_of_an_image_without_a_trace)
{
    AUTO(guest) *guest = guest_new(3, (uint32_t[]){ 4000, 0 });
    AUTO_CLOSE int fd = save_and_scribble(guest);
    uint32_t threads[] = { 1, (uint32_t)gettid() };
    struct halite_trace order = { 0 };
    bool try_eager;
    AUTO(halite_restore) *restore = open_restore(fd, 60000, &try_eager);

    cr_assert_ok(restore && halite_restore_start(restore, guest->mappings,
                                                 (struct halite_cpu_threads){ threads, 2 }, &err));
    halite_restore_guest_runs(restore, false);
    cr_assert(guest_page_is_right(guest, 3000) && guest_page_is_right(guest, 7));
    halite_restore_hurry(restore);
    wait_until_done(restore);
    cr_assert_ok(halite_restore_order(restore, &order, &err));
    cr_assert_eq(order.count, 2);
    cr_assert(order.touches[0].page == 3000 && order.touches[0].cpu == 1);
    cr_assert_eq(order.touches[1].page, 7);
    halite_trace_clear(&order);
    guest_assert_right(guest);
}

Test(restore, records_only_so_much_and_nothing_of_a_guest_at_work)
{
    for (int is_busy = 0; is_busy < 2; is_busy++) {
        AUTO(guest) *guest = guest_new(4, (uint32_t[]){ 9000, 0 });
        AUTO_CLOSE int fd = save_and_scribble(guest);
        struct halite_restore_status status = { .recording = true };
        bool try_eager;
        AUTO(halite_restore) *restore = open_restore(fd, 3600000, &try_eager);

        cr_assert_ok(restore && halite_restore_start(restore, guest->mappings,
                                                     (struct halite_cpu_threads){ 0 }, &err));
        halite_restore_guest_runs(restore, is_busy);
        if (!is_busy) {
            guest_assert_right(guest);
        }
        for (int i = 0; i < 60000 && status.recording; i++) {
            usleep(1000);
            halite_restore_status(restore, &status);
        }
        cr_assert_not(status.recording);
        cr_assert_geq(status.stats.faults.count + status.stats.zero_faults, is_busy ? 0 : 4096);
    }
}

Test(restore, answers_the_faults_of_another_mapping_of_shared_ram)
{
    AUTO(guest) *guest = guest_new(4, (uint32_t[]){ 2000, 3, 0 });
    const struct halite_mapping *ram = &guest->mappings[0];
    size_t bytes = 2000 * HALITE_PAGE_BYTES;

    guest_share(guest);
    AUTO_CLOSE int fd = save_and_scribble(guest);
    AUTO_CLOSE int uffd = need_uffd();
    bool try_eager;
    AUTO(halite_restore) *restore = open_restore(fd, 0, &try_eager);
    uint8_t *theirs = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, ram->shared_fd,
                           (off_t)ram->shared_offset);
    struct halite_shared_range range = { (uintptr_t)theirs, ram->host, bytes, false };

    cr_assert_ok(restore && halite_restore_start(restore, guest->mappings,
                                                 (struct halite_cpu_threads){ 0 }, &err));
    cr_assert_ok(halite_uffd_register(uffd, range.theirs, bytes, &err));
    struct halite_fault_relay *fault_relay = halite_fault_relay_new(uffd, &range, 1, &err);

    cr_assert_ok(fault_relay);
    for (unsigned i = 0; i < 200; i++) {
        size_t at = guest_random(guest, 2000) * HALITE_PAGE_BYTES;

        theirs[at + i] = guest->expected[at + i] = (uint8_t)i;
        cr_assert_eq(memcmp(theirs + at, guest->expected + at, HALITE_PAGE_BYTES), 0);
    }
    halite_restore_hurry(restore);
    wait_until_done(restore);
    halite_fault_relay_free(fault_relay);
    cr_assert_eq(memcmp(theirs, guest->expected, bytes), 0);
    guest_assert_right(guest);
    munmap(theirs, bytes);
}
