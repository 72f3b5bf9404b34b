/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/memfile.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <linux/userfaultfd.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "halite/base/io.h"
#include "halite/base/util.h"
#include "halite/host/kernel.h"
#include "halite/host/lease.h"
#include "halite/host/uffd.h"

/* From which MADV_DONTNEED takes hugetlb pages out of a mapping. */
#define FIRST_HUGETLB_KERNEL "5.18"
#define NO_MEMORY_WAIT_US 10000

bool halite_memfile_is_hugetlb(int fd)
{
    struct statfs fs;

    return fstatfs(fd, &fs) == 0 && (uint32_t)fs.f_type == HUGETLBFS_MAGIC &&
           (size_t)fs.f_bsize == HALITE_HUGE_BYTES;
}

static bool hugetlb_suits(struct halite_error *why)
{
    return halite_kernel_is_at_least(FIRST_HUGETLB_KERNEL) ||
           halite_fail(why, HALITE_UNSUPPORTED,
                       "it is hugetlb memory, which needs Linux " FIRST_HUGETLB_KERNEL " or later");
}

static bool lease(int fd, struct halite_error *why)
{
    int status = halite_lease_set(fd, F_WRLCK);

    if (status == -EAGAIN) {
        return halite_fail(why, HALITE_UNSUPPORTED,
                           "it is shared with another process, which has its file open");
    }
    return !status ||
           halite_fail_errno(why, -status,
                             "it may be shared with another process (use a memfd, or let QEMU own "
                             "the file), since no lease can be taken on its file");
}

/* Leaves a claim as it is. A lease overlooks whoever made a file that never had a name. */
static bool is_unshared(int fd, const struct stat *file, struct halite_error *why)
{
    if (!file->st_nlink) {
        return halite_fail(why, HALITE_UNSUPPORTED,
                           "it may be shared with another process, since its file is deleted or "
                           "was passed as an fd; let QEMU make a memfd");
    }
    if (fcntl(fd, F_GETLEASE) == F_WRLCK) {
        return true;
    }
    bool alone = lease(fd, why);

    fcntl(fd, F_SETLEASE, F_UNLCK);
    return alone;
}

static bool tmpfs_suits(const struct statfs *fs, const struct stat *file, uint64_t bytes,
                        struct halite_error *why)
{
    if (fs->f_type != TMPFS_MAGIC || !S_ISREG(file->st_mode)) {
        return halite_fail(why, HALITE_UNSUPPORTED,
                           "it is backed by a file that is not in memory; use a memfd or tmpfs");
    }
    /* A page that does not fit could only be waited for. A memfd has no such limit. */
    return !fs->f_blocks ||
           fs->f_bavail * (uint64_t)fs->f_bsize + (uint64_t)file->st_blocks * 512 >= bytes ||
           halite_fail(why, HALITE_UNSUPPORTED,
                       "its tmpfs has no room for all of it; enlarge that, or use a memfd");
}

bool halite_memfile_suits(const struct halite_mapping *mapping, uint64_t bytes,
                          struct halite_error *why)
{
    int fd = mapping->shared_fd;
    struct statfs fs;
    struct stat file;

    if (fstatfs(fd, &fs) < 0 || fstat(fd, &file) < 0) {
        return halite_fail_errno(why, errno, "its file cannot be examined");
    }
    return (mapping->hugetlb ? hugetlb_suits(why) : tmpfs_suits(&fs, &file, bytes, why)) &&
           (!mapping->named || is_unshared(fd, &file, why));
}

bool halite_memfile_claim(const struct halite_ram *ram, struct halite_error *err)
{
    for (size_t i = 0; i < ram->machine->block_count; i++) {
        if (ram->mappings[i].named && !lease(ram->mappings[i].shared_fd, err)) {
            halite_memfile_release(ram);
            return halite_fail_prefix(err, "guest RAM");
        }
    }
    return true;
}

void halite_memfile_release(const struct halite_ram *ram)
{
    for (size_t i = 0; i < ram->machine->block_count; i++) {
        if (ram->mappings[i].named) {
            fcntl(ram->mappings[i].shared_fd, F_SETLEASE, F_UNLCK);
        }
    }
}

bool halite_memfile_is_still_ours(const struct halite_ram *ram, struct halite_error *err)
{
    for (size_t i = 0; i < ram->machine->block_count; i++) {
        if (ram->mappings[i].named && fcntl(ram->mappings[i].shared_fd, F_GETLEASE) != F_WRLCK) {
            return halite_fail(err, HALITE_IO,
                               "another process has opened the file of the guest's RAM");
        }
    }
    return true;
}

/* A lease that has begun to break stays so, though the opener gives up. */
static bool renew(int fd)
{
    return fcntl(fd, F_GETLEASE) == F_WRLCK ||
           (halite_lease_set(fd, F_WRLCK) == 0 && fcntl(fd, F_SETLEASE, F_UNLCK) == 0 &&
            halite_lease_set(fd, F_WRLCK) == 0);
}

bool halite_memfile_keep_claim(const struct halite_ram *ram, uint64_t *deadline_us,
                               struct halite_error *err)
{
    bool alone = true;

    for (size_t i = 0; i < ram->machine->block_count; i++) {
        alone &= !ram->mappings[i].named || renew(ram->mappings[i].shared_fd);
    }
    if (alone) {
        *deadline_us = 0;
    } else if (!*deadline_us) {
        *deadline_us = halite_now_us() + halite_lease_break_us() / 10 * 9;
    }
    return alone || halite_now_us() < *deadline_us ||
           halite_fail(err, HALITE_IO,
                       "another process has opened the file of the guest's RAM, and cannot be kept "
                       "from it any longer");
}

bool halite_memfile_hides_holes(const struct halite_ram *ram)
{
    bool any = false;

    for (size_t i = 0; i < ram->machine->block_count; i++) {
        struct stat file;

        any |= ram->mappings[i].hugetlb && (fstat(ram->mappings[i].shared_fd, &file) < 0 ||
                                            file.st_blocks * 512 < file.st_size);
    }
    return any;
}

bool halite_memfile_take_from_pool(uint8_t *host, size_t bytes, struct halite_error *err)
{
    return madvise(host, bytes, MADV_POPULATE_WRITE) == 0 ||
           halite_fail_errno(err, ENOMEM, "there is no free hugetlb page (" HALITE_POOL_REMEDY ")");
}

bool halite_memfile_read(const struct halite_mapping *mapping, uint64_t offset, uint8_t *to,
                         size_t bytes, struct halite_error *err)
{
    return halite_read_at(mapping->shared_fd, to, bytes, mapping->shared_offset + offset, err) ||
           halite_fail_prefix(err, "guest RAM");
}

bool halite_memfile_empty(const struct halite_mapping *mapping, size_t bytes, int uffd,
                          struct halite_error *err)
{
    uintptr_t address = (uintptr_t)mapping->host;

    if (mapping->hugetlb ? !halite_uffd_register_minor(uffd, address, bytes, err)
                         : !halite_uffd_register(uffd, address, bytes, err)) {
        return false;
    }
    if (!mapping->hugetlb) {
        /* Before Linux 6.4, khugepaged would fill the holes around a page with zeros. */
        madvise(mapping->host, bytes, MADV_NOHUGEPAGE);
    }
    return madvise(mapping->host, bytes, mapping->hugetlb ? MADV_DONTNEED : MADV_REMOVE) == 0 ||
           halite_fail_errno(err, errno, "cannot empty guest RAM");
}

void halite_memfile_end_restore(const struct halite_ram *ram)
{
    for (size_t i = 0; i < ram->machine->block_count; i++) {
        if (ram->mappings[i].shared_fd >= 0 && !ram->mappings[i].hugetlb) {
            madvise(ram->mappings[i].host, ram->machine->blocks[i].page_count * HALITE_PAGE_BYTES,
                    MADV_HUGEPAGE);
        }
    }
}

bool halite_memfile_map(int uffd, uint64_t address, size_t bytes, bool hugetlb)
{
    size_t page_bytes = hugetlb ? HALITE_HUGE_BYTES : HALITE_PAGE_BYTES, limit = bytes;
    bool all = true;

    for (size_t done = 0; done < bytes;) {
        struct uffdio_continue request = { .range = { address + done, MIN(bytes - done, limit) } };

        if (ioctl(uffd, UFFDIO_CONTINUE, &request) == 0 || request.mapped > 0) {
            done += (size_t)request.mapped;
        } else if (errno == ENOENT && limit > page_bytes) {
            /* One call cannot cross from one VMA to the next. */
            limit = page_bytes;
        } else if (errno != EAGAIN && errno != EINTR) {
            /* Whoever mapped a page that is there already has woken its waiters. */
            all &= errno == EEXIST;
            done += page_bytes;
        }
    }
    return all;
}

/* Fails with EEXIST if the file has got a page there meanwhile. */
static bool fill_hole(int uffd, uint64_t address, bool hugetlb)
{
    static uint8_t zeros[HALITE_HUGE_BYTES] __attribute__((aligned(HALITE_PAGE_BYTES)));
    struct uffdio_zeropage small = { .range = { address, HALITE_PAGE_BYTES } };
    struct uffdio_copy huge = { .dst = address, .src = (uintptr_t)zeros, .len = sizeof(zeros) };

    if (!hugetlb) {
        return ioctl(uffd, UFFDIO_ZEROPAGE, &small) == 0;
    }
    /* To copy from what is not mapped, the kernel would want a second page from the pool. */
    madvise(zeros, sizeof(zeros), MADV_POPULATE_READ);
    return ioctl(uffd, UFFDIO_COPY, &huge) == 0;
}

void halite_memfile_answer(int uffd, uint64_t address, bool hugetlb)
{
    size_t bytes = hugetlb ? HALITE_HUGE_BYTES : HALITE_PAGE_BYTES;

    address -= address % bytes;
    if (!halite_memfile_map(uffd, address, bytes, hugetlb) && !fill_hole(uffd, address, hugetlb)) {
        usleep(errno == EEXIST ? 0 : NO_MEMORY_WAIT_US);
    }
    halite_uffd_wake(uffd, address, bytes);
}
