/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Huge pages that move into a frame while the guest, or a device, is using it. */
#include <fcntl.h>
#include <liburing.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#include "halite/host/huge.h"
#include "halite/host/mover.h"
#include "halite/host/pagemap.h"
#include "halite/host/uffd.h"
#include "tests/unit/fixture.h"

enum {
    STAGED = 's',
    GUESTS = 'g',
    LAST_PAGE = HALITE_HUGE_PAGES - 1,
};

static struct {
    int uffd;
    struct halite_mover *mover;
    uint8_t *to, *from;
    atomic_bool stop;
} t;

static uint8_t *guest_page(size_t index)
{
    return t.to + index * HALITE_PAGE_BYTES;
}

static void restage(void)
{
    madvise(t.to, HALITE_HUGE_BYTES, MADV_DONTNEED);
    memset(t.from, STAGED, HALITE_HUGE_BYTES);
    need_huge_page(t.from);
}

static void prepare(bool merging)
{
    t.uffd = need_uffd();
    t.mover = need_mover(t.uffd, merging);
    cr_assert_ok((t.to = halite_frames_map(HALITE_HUGE_BYTES, &err)) &&
                 (t.from = halite_frames_map(HALITE_HUGE_BYTES, &err)) &&
                 halite_uffd_register(t.uffd, (uintptr_t)t.to, HALITE_HUGE_BYTES, &err));
    restage();
}

static void give_page(size_t index)
{
    static uint8_t bytes[HALITE_PAGE_BYTES] = { GUESTS };

    cr_assert_ok(
        halite_uffd_fill(t.uffd, (uintptr_t)guest_page(index), bytes, sizeof(bytes), &err));
}

/* The first and last pages are the guest's, and the rest still missing. */
static void assert_refused(void)
{
    AUTO_CLOSE int pagemap = halite_pagemap_open();
    struct halite_frame_pages pages;

    cr_assert_not(halite_mover_move(t.mover, t.to, t.from));
    cr_assert(halite_pagemap_read_frame(pagemap, t.to, &pages) && pages.count == 2);
    cr_assert(*guest_page(0) == GUESTS && *guest_page(LAST_PAGE) == GUESTS);
    cr_assert(t.from[0] == STAGED && frame_is_huge(t.from));
}

Test(mover, an_empty_frame_gets_the_huge_page)
{
    prepare(false);
    cr_assert(halite_mover_move(t.mover, t.to, t.from));
    cr_assert(frame_is_huge(t.to) && *guest_page(LAST_PAGE) == STAGED);
    halite_mover_free(t.mover);
}

static void *count_up(void *opaque)
{
    atomic_uint *count = opaque;

    while (!t.stop) {
        ++*(volatile unsigned *)(guest_page(*count % 8 * 64) + 4);
        ++*count;
    }
    return NULL;
}

Test(mover, no_write_is_lost_in_a_merge)
{
    prepare(true);
    for (int round = 0; round < 100; round++, restage()) {
        atomic_uint count = 0;
        unsigned sum = 0;
        pthread_t thread;

        for (size_t i = 0; i < 8; i++) {
            give_page(i * 64);
        }
        cr_assert_ok(
            halite_uffd_fill(t.uffd, (uintptr_t)guest_page(1), NULL, HALITE_PAGE_BYTES, &err));
        t.stop = false;
        cr_assert_eq(pthread_create(&thread, NULL, count_up, &count), 0);
        while (!count) {
            usleep(50);
        }
        cr_assert(halite_mover_move(t.mover, t.to, t.from));
        t.stop = true;
        pthread_join(thread, NULL);
        for (size_t i = 0; i < 8; i++) {
            sum += *(unsigned *)(guest_page(i * 64) + 4);
        }
        cr_assert_eq(sum, count);
        cr_assert(*guest_page(0) == GUESTS && *guest_page(1) == 0 && *guest_page(2) == STAGED);
    }
    halite_mover_free(t.mover);
}

Test(mover, a_merged_frame_is_huge)
{
    prepare(true);
    give_page(7);
    cr_assert(halite_mover_move(t.mover, t.to, t.from) && frame_is_huge(t.to));
    halite_mover_free(t.mover);
}

Test(mover, a_read_into_a_pinned_page_still_arrives)
{
    struct io_uring ring;
    struct io_uring_cqe *completion;
    AUTO_CLOSE int fd = new_file();

    prepare(true);
    give_page(0);
    give_page(LAST_PAGE);
    if (io_uring_queue_init(1, &ring, 0) < 0) {
        cr_skip_test("needs io_uring");
    }
    cr_assert_eq(io_uring_register_buffers(&ring, &(struct iovec){ guest_page(LAST_PAGE), 1 }, 1),
                 0);
    assert_refused();
    cr_assert_eq(write(fd, "d", 1), 1);
    io_uring_prep_read_fixed(io_uring_get_sqe(&ring), fd, guest_page(LAST_PAGE), 1, 0, 0);
    cr_assert(io_uring_submit(&ring) == 1 && io_uring_wait_cqe(&ring, &completion) == 0);
    cr_assert_eq(*guest_page(LAST_PAGE), 'd');
    halite_mover_free(t.mover);
}

/* A pipe refers to a page as NFS does, and tmpfs has no device either. */
Test(mover, pages_stay_once_a_file_is_open_whose_direct_io_may_not_pin_them)
{
    int ends[2];
    char seen;

    prepare(true);
    give_page(0);
    give_page(LAST_PAGE);
    AUTO_CLOSE int fd = open("/dev/shm", O_TMPFILE | O_RDWR | O_DIRECT | O_CLOEXEC, 0600);

    if (fd < 0) {
        cr_skip_test("needs a tmpfs at /dev/shm that takes O_DIRECT");
    }
    cr_assert(pipe(ends) == 0 && vmsplice(ends[1], &(struct iovec){ t.to, 1 }, 1, 0) == 1);
    assert_refused();
    cr_assert_not(halite_mover_merges(t.mover));
    *t.to = 'n';
    cr_assert(read(ends[0], &seen, 1) == 1 && seen == 'n');
    halite_mover_free(t.mover);
}
