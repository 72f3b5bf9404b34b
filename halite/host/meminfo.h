/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* How much memory the host has to spare. */
#ifndef HALITE_MEMINFO_H
#define HALITE_MEMINFO_H

#include <stdint.h>

/* What can be had without swapping, not counting hugetlb pages; or UINT64_MAX if it is unknown. */
uint64_t halite_meminfo_available_bytes(void);

/* Likewise, what the limits of this process's cgroup and those above it leave. */
uint64_t halite_meminfo_cgroup_available_bytes(void);
/* The same for the text of any /proc/PID/cgroup. A cgroup that has gone limits nothing. */
uint64_t halite_meminfo_available_bytes_in(const char *text);

#endif
