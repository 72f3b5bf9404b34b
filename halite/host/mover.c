/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A huge page can move only into a frame that has no page table. So where the guest has pages
 * already, they are merged: moved out to a siding, where the guest cannot change them; copied into
 * the huge page; and dropped, with their table. A guest that wants one meanwhile takes a fault.
 *
 * I/O that is in flight would land in the old page and be lost. The kernel refuses to move a page
 * that is pinned for it, but some file systems only take a reference, which it does not see.
 */
#include "halite/host/mover.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "halite/base/util.h"
#include "halite/host/huge.h"
#include "halite/host/kernel.h"
#include "halite/host/pagemap.h"
#include "halite/host/uffd.h"

/*
 * KVM pins the pages of nested guests from 6.13, empty page tables are freed from 6.14, and until
 * 6.16 a page could be corrupted if it was being swapped out as it moved.
 */
#define FIRST_MERGING_KERNEL "6.16"
#define RETRY_WAIT_US 1000

struct halite_mover {
    int uffd, pagemap;
    uint8_t *siding;    /* Registered too, since only such memory can be moved into. */
    atomic_bool merges; /* Publishes nothing. */
};
DEFINE_AUTO(halite_mover)

/* NFS, CephFS and ZFS are among those that do not pin, and like them have no device of their own.
 */
static bool may_write_unpinned(int fd)
{
    int flags = fcntl(fd, F_GETFL);
    struct statx status;

    return flags >= 0 && (flags & O_DIRECT) &&
           (statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE, &status) < 0 ||
            (S_ISREG(status.stx_mode) && !status.stx_dev_major));
}

static bool all_io_pins(void)
{
    DIR *fds = opendir("/proc/self/fd");
    const struct dirent *entry;
    bool good = fds;

    while (good && (errno = 0, entry = readdir(fds))) {
        good = entry->d_name[0] == '.' || !may_write_unpinned((int)strtol(entry->d_name, NULL, 10));
    }
    good &= !errno;
    if (fds) {
        closedir(fds);
    }
    return good;
}

struct halite_mover *halite_mover_new(int uffd, struct halite_error *err)
{
    AUTO(halite_mover) *mover = halite_alloc(1, sizeof(*mover), err);

    if (!mover) {
        return NULL;
    }
    mover->uffd = uffd;
    mover->pagemap = halite_pagemap_open();
    if (!(mover->siding = halite_frames_map(HALITE_HUGE_BYTES, err)) ||
        !halite_uffd_register(uffd, (uintptr_t)mover->siding, HALITE_HUGE_BYTES, err)) {
        return NULL;
    }
    /* A kernel that can move pages finds that there is none. */
    halite_uffd_move(uffd, (uintptr_t)mover->siding, mover->siding + HALITE_PAGE_BYTES,
                     HALITE_PAGE_BYTES, false);
    if (errno != ENOENT || mover->pagemap < 0 || !halite_huge_pages_are_allowed()) {
        return halite_fail_null(err, HALITE_UNSUPPORTED, "this host cannot move huge pages");
    }
    mover->merges = halite_kernel_is_at_least(FIRST_MERGING_KERNEL) && all_io_pins();
    return TAKE(mover);
}

void halite_mover_free(struct halite_mover *mover)
{
    if (mover) {
        halite_frames_unmap(mover->siding, HALITE_HUGE_BYTES);
        close_fd(&mover->pagemap);
        free(mover);
    }
}

bool halite_mover_merges(const struct halite_mover *mover)
{
    return mover->merges;
}

/* The siding has the only copy of its pages, so what follows waits for any trouble to pass. */
static void fill(const struct halite_mover *mover, uint8_t *to, const uint8_t *from, size_t bytes)
{
    while (!halite_uffd_fill(mover->uffd, (uintptr_t)to, from, bytes, IGNORE_ERROR)) {
        usleep(RETRY_WAIT_US);
    }
}

static void put_back(const struct halite_mover *mover, uint8_t *to, const uint8_t *page)
{
    while (!halite_uffd_move(mover->uffd, (uintptr_t)to, page, HALITE_PAGE_BYTES, false)) {
        /* Some kernels report EEXIST of a page that they have moved. A busy one is KSM's. */
        if (errno == EEXIST) {
            return;
        }
        if (errno == EBUSY) {
            fill(mover, to, page, HALITE_PAGE_BYTES);
            return;
        }
        usleep(RETRY_WAIT_US);
    }
}

/* Empties the frame at `to` into the huge page, or does nothing. */
static bool merge(struct halite_mover *mover, uint8_t *to, uint8_t *from)
{
    struct halite_frame_pages taken;
    bool good = halite_uffd_move(mover->uffd, (uintptr_t)mover->siding, to, HALITE_HUGE_BYTES,
                                 true) == HALITE_HUGE_BYTES;

    /* Only now, since a disk can be plugged in at any time, but no I/O can start on the siding. */
    if (good && !all_io_pins()) {
        mover->merges = false;
        good = false;
    }
    while (!halite_pagemap_read_frame(mover->pagemap, mover->siding, &taken)) {
        usleep(RETRY_WAIT_US);
    }
    for (size_t at = 0; at < HALITE_HUGE_BYTES; at += HALITE_PAGE_BYTES) {
        if (!bit_test(taken.bits, at / HALITE_PAGE_BYTES)) {
            continue;
        }
        if (good) {
            memcpy(from + at, mover->siding + at, HALITE_PAGE_BYTES);
        } else {
            put_back(mover, to + at, mover->siding + at);
        }
    }
    return good;
}

static void move_in(const struct halite_mover *mover, uint8_t *to, const uint8_t *from)
{
    /* It is empty, so this frees only its page table. */
    madvise(to, HALITE_HUGE_BYTES, MADV_DONTNEED);
    uint64_t moved = halite_uffd_move(mover->uffd, (uintptr_t)to, from, HALITE_HUGE_BYTES, false);

    fill(mover, to + moved, from + moved, HALITE_HUGE_BYTES - moved);
}

bool halite_mover_move(struct halite_mover *mover, uint8_t *to, uint8_t *from)
{
    struct halite_frame_pages present;

    if ((uintptr_t)to % HALITE_HUGE_BYTES || !halite_pagemap_is_huge(mover->pagemap, from) ||
        !halite_pagemap_read_frame(mover->pagemap, to, &present) ||
        present.count == HALITE_HUGE_PAGES ||
        (present.count && (!mover->merges || present.any_swapped))) {
        return false;
    }
    bool is_empty = !present.count || merge(mover, to, from);

    if (is_empty) {
        move_in(mover, to, from);
    }
    /* A kernel that misreports a move wakes nobody. */
    halite_uffd_wake(mover->uffd, (uintptr_t)to, HALITE_HUGE_BYTES);
    if (present.count) {
        madvise(mover->siding, HALITE_HUGE_BYTES, MADV_DONTNEED);
    }
    return is_empty;
}
