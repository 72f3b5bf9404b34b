/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/uffd.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "halite/base/util.h"
#include "halite/guest/machine.h"
#include "halite/host/kernel.h"

/* Newer than the oldest headers that we build with. */
#ifndef USERFAULTFD_IOC_NEW
#define USERFAULTFD_IOC_NEW _IO(0xAA, 0x00)
#endif
#ifndef UFFDIO_MOVE
struct uffdio_move {
    __u64 dst, src, len, mode;
    __s64 move;
};
#define UFFDIO_MOVE_MODE_ALLOW_SRC_HOLES ((__u64)1 << 1)
#define UFFDIO_MOVE _IOWR(UFFDIO, 0x05, struct uffdio_move)
#endif

/* Before it, pages would turn read-only, and a write could copy one that has I/O in flight. */
#define FIRST_SHEDDING_KERNEL "5.19"
#define READ_BATCH 32u
#define NO_MEMORY_WAIT_US 10000

void halite_fault_stats_add(struct halite_fault_stats *stats, uint64_t elapsed_us)
{
    stats->count++;
    stats->total_us += elapsed_us;
    stats->max_us = MAX(stats->max_us, elapsed_us);
}

int halite_uffd_new(int device_fd, struct halite_error *err)
{
    const int flags = O_CLOEXEC | O_NONBLOCK;
    struct uffdio_api api = { .api = UFFD_API, .features = UFFD_FEATURE_THREAD_ID };
    AUTO_CLOSE int uffd = device_fd >= 0 ? ioctl(device_fd, USERFAULTFD_IOC_NEW, flags)
                                         : (int)syscall(SYS_userfaultfd, flags);

    if (uffd < 0 || ioctl(uffd, UFFDIO_API, &api) < 0) {
        return halite_fail_errno_fd(
            err, errno,
            "no userfaultfd (run halited, or let QEMU open " HALITE_UFFD_DEVICE
            "; before Linux 6.1, set vm.unprivileged_userfaultfd=1)");
    }
    return take_fd(&uffd);
}

static bool register_for(uint64_t mode, int uffd, uint64_t address, uint64_t bytes,
                         struct halite_error *err)
{
    struct uffdio_register request = { .range = { address, bytes }, .mode = mode };

    return ioctl(uffd, UFFDIO_REGISTER, &request) == 0 ||
           halite_fail_errno(err, errno, "cannot register guest RAM with userfaultfd");
}

bool halite_uffd_register(int uffd, uint64_t address, uint64_t bytes, struct halite_error *err)
{
    return register_for(UFFDIO_REGISTER_MODE_MISSING, uffd, address, bytes, err);
}

bool halite_uffd_register_minor(int uffd, uint64_t address, uint64_t bytes,
                                struct halite_error *err)
{
    return register_for(UFFDIO_REGISTER_MODE_MISSING | UFFDIO_REGISTER_MODE_MINOR, uffd, address,
                        bytes, err);
}

void halite_uffd_unregister(int uffd, uint64_t address, uint64_t bytes)
{
    ioctl(uffd, UFFDIO_UNREGISTER, &(struct uffdio_range){ address, bytes });
    /* The kernel wakes before it unregisters, and a fault can slip in between. */
    halite_uffd_wake(uffd, address, bytes);
}

bool halite_uffd_shed(int uffd, uint64_t address, uint64_t bytes)
{
    /* Unregistering must not follow a failure: the range may be another userfaultfd's. */
    if (!halite_kernel_is_at_least(FIRST_SHEDDING_KERNEL) ||
        !register_for(UFFDIO_REGISTER_MODE_WP, uffd, address, bytes, IGNORE_ERROR)) {
        return false;
    }
    /* Lifting a protection that was never set is announced to KVM all the same. */
    ioctl(uffd, UFFDIO_WRITEPROTECT, &(struct uffdio_writeprotect){ .range = { address, bytes } });
    halite_uffd_unregister(uffd, address, bytes);
    return true;
}

void halite_uffd_wake(int uffd, uint64_t address, uint64_t bytes)
{
    ioctl(uffd, UFFDIO_WAKE, &(struct uffdio_range){ address, bytes });
}

int halite_uffd_read(int uffd, struct halite_fault *faults, unsigned room, struct halite_error *err)
{
    struct uffd_msg messages[READ_BATCH];
    ssize_t bytes = read(uffd, messages, MIN(room, READ_BATCH) * sizeof(*messages));
    int count = 0;

    if (bytes < 0 && (errno == EAGAIN || errno == EINTR)) {
        return 0;
    }
    if (bytes <= 0) {
        return halite_fail_errno_fd(err, bytes ? errno : EBADF, "cannot read from the userfaultfd");
    }
    for (size_t i = 0; i < (size_t)bytes / sizeof(*messages); i++) {
        if (messages[i].event == UFFD_EVENT_PAGEFAULT) {
            faults[count++] = (struct halite_fault){
                .address = messages[i].arg.pagefault.address & ~(HALITE_PAGE_BYTES - 1),
                .thread_id = messages[i].arg.pagefault.feat.ptid,
            };
        }
    }
    return count;
}

bool halite_uffd_relay_new(int *out_fd, int *in_fd, struct halite_error *err)
{
    int ends[2];

    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0) {
        return halite_fail_errno(err, errno, "cannot make a pipe");
    }
    *out_fd = ends[0];
    *in_fd = ends[1];
    return true;
}

bool halite_uffd_relay(int in_fd, uint64_t address)
{
    struct uffd_msg message = { .event = UFFD_EVENT_PAGEFAULT, .arg.pagefault.address = address };

    return write(in_fd, &message, sizeof(message)) == sizeof(message);
}

/* These return how many bytes they placed, or a negative errno if none. */
typedef int64_t place_fn(int uffd, uint64_t address, const uint8_t *bytes, uint64_t length);

static int64_t continue_some(int uffd, uint64_t address, const uint8_t *bytes, uint64_t length)
{
    struct uffdio_continue request = { .range = { address, length } };

    (void)bytes;
    if (ioctl(uffd, UFFDIO_CONTINUE, &request) == 0) {
        return (int64_t)length;
    }
    return request.mapped > 0 ? request.mapped : -errno;
}

static int64_t fill_some(int uffd, uint64_t address, const uint8_t *bytes, uint64_t length)
{
    struct uffdio_copy copy = { .dst = address, .src = (uintptr_t)bytes, .len = length };
    struct uffdio_zeropage zero = { .range = { address, length } };

    if ((bytes ? ioctl(uffd, UFFDIO_COPY, &copy) : ioctl(uffd, UFFDIO_ZEROPAGE, &zero)) == 0) {
        return (int64_t)length;
    }
    int64_t filled = bytes ? copy.copy : zero.zeropage;

    return filled > 0 ? filled : -errno;
}

static bool place_all(place_fn *place, int uffd, uint64_t address, const uint8_t *bytes,
                      uint64_t length, struct halite_error *err)
{
    uint64_t limit = length;
    bool has_skipped = false;

    for (uint64_t done = 0; done < length;) {
        int64_t result =
            place(uffd, address + done, bytes ? bytes + done : NULL, MIN(length - done, limit));

        if (result > 0) {
            done += (uint64_t)result;
        } else if (result == -EEXIST) {
            done += HALITE_PAGE_BYTES;
            has_skipped = true;
        } else if (result == -ENOENT && limit > HALITE_PAGE_BYTES) {
            /* One call cannot cross from one VMA to the next. */
            limit = HALITE_PAGE_BYTES;
        } else if (result == -ENOMEM) {
            usleep(NO_MEMORY_WAIT_US);
        } else if (result != -EAGAIN && result != -EINTR) {
            return halite_fail_errno(err, (int)-result, "cannot place pages in guest RAM");
        }
    }
    /* A page looks missing while one thread copies it on write, and a second then waits for it. */
    if (has_skipped) {
        halite_uffd_wake(uffd, address, length);
    }
    return true;
}

bool halite_uffd_fill(int uffd, uint64_t address, const uint8_t *bytes, uint64_t length,
                      struct halite_error *err)
{
    return place_all(fill_some, uffd, address, bytes, length, err);
}

bool halite_uffd_continue(int uffd, uint64_t address, uint64_t length, struct halite_error *err)
{
    return place_all(continue_some, uffd, address, NULL, length, err);
}

uint64_t halite_uffd_move(int uffd, uint64_t address, const uint8_t *from, uint64_t length,
                          bool skip_holes)
{
    struct uffdio_move move = {
        .dst = address,
        .src = (uintptr_t)from,
        .len = length,
        .mode = skip_holes ? UFFDIO_MOVE_MODE_ALLOW_SRC_HOLES : 0,
    };

    return ioctl(uffd, UFFDIO_MOVE, &move) == 0 ? length : (uint64_t)MAX(move.move, 0);
}

uint64_t halite_uffd_address(const struct halite_uffd_ram *ram, uint32_t page)
{
    const struct halite_ram_block *block = halite_machine_block_of(ram->machine, page);

    return ram->addresses[block - ram->machine->blocks] +
           (page - block->first_page) * HALITE_PAGE_BYTES;
}

static bool fill_pages(void *opaque, uint32_t first_page, uint32_t count, const uint8_t *bytes,
                       struct halite_error *err)
{
    const struct halite_uffd_ram *ram = opaque;

    return halite_uffd_fill(ram->uffd, halite_uffd_address(ram, first_page), bytes,
                            count * HALITE_PAGE_BYTES, err);
}

struct halite_installer halite_uffd_installer(const struct halite_uffd_ram *ram)
{
    return (struct halite_installer){ .put = fill_pages, .opaque = (void *)ram };
}

void halite_uffd_for_all(const struct halite_uffd_ram *ram,
                         void (*act)(int uffd, uint64_t address, uint64_t bytes))
{
    for (size_t i = 0; i < ram->machine->block_count; i++) {
        act(ram->uffd, ram->addresses[i], ram->machine->blocks[i].page_count * HALITE_PAGE_BYTES);
    }
}
