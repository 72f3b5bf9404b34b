/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Another process that maps the guest's shared RAM during a lazy restore, and has given us its
 * userfaultfd. A thread answers each of its faults by touching the same page here. So it needs to
 * know nothing of the engine, or of where that runs.
 */
#ifndef HALITE_FAULT_RELAY_H
#define HALITE_FAULT_RELAY_H

#include <sys/types.h>

#include "halite/host/ram.h"

struct halite_shared_range {
    uint64_t theirs; /* Its address in that process, which has registered it for missing pages. */
    uint8_t *ours;
    uint64_t bytes;
    bool hugetlb;
};

/*
 * For a process that does not tell: finds where it has mapped a part of a file. Fails unless there
 * is just one such place, and this process may look.
 */
bool halite_fault_relay_locate(pid_t pid, int fd, uint64_t offset, uint64_t bytes,
                               uint64_t *address, struct halite_error *err);

/* Keeps neither the fd nor the array. That process must not have touched the ranges yet. */
struct halite_fault_relay;
struct halite_fault_relay *halite_fault_relay_new(int uffd,
                                                  const struct halite_shared_range *ranges,
                                                  size_t count, struct halite_error *err);

/* Only once the restore is done. */
void halite_fault_relay_free(struct halite_fault_relay *relay);

#endif
