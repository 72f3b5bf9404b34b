/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* userfaultfd. Addresses are in the process that created the fd. */
#ifndef HALITE_UFFD_H
#define HALITE_UFFD_H

#include <stddef.h>
#include <stdint.h>

#include "halite/guest/installer.h"

#define HALITE_UFFD_DEVICE "/dev/userfaultfd"

struct halite_fault {
    uint64_t address;
    uint32_t thread_id;
};

struct halite_fault_stats {
    uint64_t count;
    uint64_t total_us;
    uint64_t max_us;
};

void halite_fault_stats_add(struct halite_fault_stats *stats, uint64_t elapsed_us);

/*
 * Makes a non-blocking userfaultfd that also handles faults taken in the kernel, as KVM's are:
 * from an open HALITE_UFFD_DEVICE, or with -1 by the system call. Returns it, or -1.
 */
int halite_uffd_new(int device_fd, struct halite_error *err);

bool halite_uffd_register(int uffd, uint64_t address, uint64_t bytes, struct halite_error *err);
/* For a mapping of a file in memory: pages that the file has fault too, until they are mapped. */
bool halite_uffd_register_minor(int uffd, uint64_t address, uint64_t bytes,
                                struct halite_error *err);
/* Also wakes every thread that waits in the range. */
void halite_uffd_unregister(int uffd, uint64_t address, uint64_t bytes);
void halite_uffd_wake(int uffd, uint64_t address, uint64_t bytes);

/*
 * Makes KVM drop its own mappings of anonymous memory that is not registered. The memory may be in
 * use, and stays as it is. Returns whether the kernel could.
 */
bool halite_uffd_shed(int uffd, uint64_t address, uint64_t bytes);

/* Takes up to `room` waiting faults. Returns their count, or -1. */
int halite_uffd_read(int uffd, struct halite_fault *faults, unsigned room,
                     struct halite_error *err);

/*
 * A relay is a pipe whose `out_fd` can be read as a userfaultfd is, for faults that were taken
 * elsewhere. Passing one on fails if the relay is full.
 */
bool halite_uffd_relay_new(int *out_fd, int *in_fd, struct halite_error *err);
bool halite_uffd_relay(int in_fd, uint64_t address);

/*
 * Fills the missing pages of a range from `bytes`, or with zeros if that is NULL, and wakes all who
 * wait in it. Pages that are present are left alone, so filling twice does no harm. Waits for
 * memory if there is none.
 */
bool halite_uffd_fill(int uffd, uint64_t address, const uint8_t *bytes, uint64_t length,
                      struct halite_error *err);

/* The same with the pages that the mapped file has. A private mapping gets them read-only. */
bool halite_uffd_continue(int uffd, uint64_t address, uint64_t length, struct halite_error *err);

/*
 * Moves pages of this process into the range without copying, keeping huge pages whole (Linux 6.8).
 * Returns how many bytes it got through; if none, errno says why.
 */
uint64_t halite_uffd_move(int uffd, uint64_t address, const uint8_t *from, uint64_t length,
                          bool skip_holes);

/* Guest RAM that is registered with a userfaultfd. */
struct halite_uffd_ram {
    const struct halite_machine *machine;
    const uint64_t *addresses; /* Of each of its RAM blocks. */
    int uffd;
};

uint64_t halite_uffd_address(const struct halite_uffd_ram *ram, uint32_t page);
/* Fills pages of `ram`, which it borrows, as halite_uffd_fill() does. */
struct halite_installer halite_uffd_installer(const struct halite_uffd_ram *ram);

/* Calls halite_uffd_wake() or halite_uffd_unregister() for all of it. */
void halite_uffd_for_all(const struct halite_uffd_ram *ram,
                         void (*act)(int uffd, uint64_t address, uint64_t bytes));

#endif
