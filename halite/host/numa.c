/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/numa.h"

#include <errno.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>

#include "halite/base/util.h"

#define MAX_NODES 1024UL /* The most that Linux can be built for. */

struct policy {
    int mode;
    unsigned long nodes[MAX_NODES / (8 * sizeof(unsigned long))];
};

struct halite_numa_binding {
    struct halite_ram ram;
    uint64_t bound[HALITE_MAX_RAM_BLOCKS / 64]; /* By RAM block. */
};
DEFINE_AUTO(halite_numa_binding)

/* Both calls want one more than the number of bits. */
static bool get_policy(struct policy *policy, const void *address, unsigned long flags)
{
    return syscall(SYS_get_mempolicy, &policy->mode, policy->nodes, MAX_NODES + 1, address,
                   flags) == 0;
}

static bool bind_range(uint8_t *host, size_t bytes, const struct policy *policy)
{
    return syscall(SYS_mbind, host, bytes, (unsigned long)policy->mode, policy->nodes,
                   MAX_NODES + 1, 0UL) == 0;
}

static bool set_policy(const struct halite_ram *ram, size_t block, const struct policy *policy)
{
    return bind_range(ram->mappings[block].host,
                      ram->machine->blocks[block].page_count * HALITE_PAGE_BYTES, policy);
}

/* Fails only where the kernel has no NUMA, or a container forbids asking. */
static bool get_own_binding(struct policy *policy)
{
    if (!get_policy(policy, NULL, 0)) {
        return false;
    }
    if (policy->mode != MPOL_DEFAULT && policy->mode != MPOL_LOCAL) {
        return true;
    }
    bool good = get_policy(policy, NULL, MPOL_F_MEMS_ALLOWED);

    policy->mode = MPOL_BIND;
    return good;
}

struct halite_numa_binding *halite_numa_binding_new(const struct halite_ram *ram,
                                                    struct halite_error *err)
{
    AUTO(halite_numa_binding) *binding = halite_alloc(1, sizeof(*binding), err);
    struct policy own, present;

    if (!binding) {
        return NULL;
    }
    bool is_known = get_own_binding(&own);

    binding->ram = *ram;
    for (size_t i = 0; is_known && i < ram->machine->block_count; i++) {
        if (!get_policy(&present, ram->mappings[i].host, MPOL_F_ADDR) ||
            present.mode != MPOL_DEFAULT) {
            continue;
        }
        bit_set(binding->bound, i);
        if (!set_policy(ram, i, &own)) {
            return halite_fail_errno_null(err, errno, "cannot keep guest RAM on its NUMA nodes");
        }
    }
    return TAKE(binding);
}

void halite_numa_binding_free(struct halite_numa_binding *binding)
{
    for (size_t i = 0; binding && i < binding->ram.machine->block_count; i++) {
        if (bit_test(binding->bound, i)) {
            set_policy(&binding->ram, i, &(struct policy){ .mode = MPOL_DEFAULT });
        }
    }
    free(binding);
}

bool halite_numa_copy_policy(uint8_t *to, const uint8_t *from, size_t bytes,
                             struct halite_error *err)
{
    struct policy policy;

    return !get_policy(&policy, from, MPOL_F_ADDR) || policy.mode == MPOL_DEFAULT ||
           bind_range(to, bytes, &policy) ||
           halite_fail_errno(err, errno, "cannot keep guest RAM on its NUMA nodes");
}
