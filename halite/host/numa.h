/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Keeps RAM on its NUMA nodes while another process fills it. The kernel places a page by the
 * policy of the mapping, or else by the policy and cpuset of whoever asks for the page. So what
 * binds this process, as numactl or a cgroup does, has to be written into the mappings meanwhile.
 */
#ifndef HALITE_NUMA_H
#define HALITE_NUMA_H

#include "halite/host/ram.h"

/* Gives this thread's binding to the RAM blocks that have no policy. Borrows what `ram` holds. */
struct halite_numa_binding;
struct halite_numa_binding *halite_numa_binding_new(const struct halite_ram *ram,
                                                    struct halite_error *err);

/* Takes it back. Pages stay where they are. */
void halite_numa_binding_free(struct halite_numa_binding *binding);

/* Has pages at `to` come from the nodes that those at `from` would. */
bool halite_numa_copy_policy(uint8_t *to, const uint8_t *from, size_t bytes,
                             struct halite_error *err);

#endif
