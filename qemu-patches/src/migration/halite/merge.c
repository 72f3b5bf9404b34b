/*
 * Keeping KSM out of a lazy save's pause
 *
 * Before mremap() moves mergeable memory, it undoes all merging.  Even if KSM
 * has never run, Linux 6.1 and 6.12 look up each page for that.  So we have it
 * done before the guest stops.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/thread-pool.h"
#include "hw/boards.h"
#include "qemu/madvise.h"
#include "qemu/units.h"
#include "system/hostmem.h"
#include "merge.h"

/* The guest's page faults wait for each call */
#define HALITE_UNMERGE_STEP (32 * MiB)

/* Whether a RAM block is mergeable and large enough to be moved; and where. */
static bool get_range(const HaliteGuest *guest, unsigned index,
                      struct iovec *range)
{
    struct halite_ram ram = qemu_halite_guest_ram(guest);
    Object *owner = memory_region_owner(guest->regions->pdata[index]);
    Object *backend = object_dynamic_cast(owner, TYPE_MEMORY_BACKEND);

    range->iov_base = ram.mappings[index].host;
    range->iov_len = ram.machine->blocks[index].page_count * HALITE_PAGE_BYTES;
    return range->iov_len >= HALITE_HUGE_BYTES &&
           (backend ? MEMORY_BACKEND(backend)->merge
                    : machine_mem_merge(current_machine));
}

/* Without the BQL.  Whatever this fails to do, mremap() does. */
static int unmerge(void *opaque)
{
    const struct iovec *range = opaque;

    for (size_t done = 0; done < range->iov_len; done += HALITE_UNMERGE_STEP) {
        qemu_madvise(range->iov_base + done,
                     MIN(HALITE_UNMERGE_STEP, range->iov_len - done),
                     QEMU_MADV_UNMERGEABLE);
    }
    return 0;
}

void coroutine_fn qemu_halite_merge_suspend(const HaliteGuest *guest)
{
    struct iovec range;

    for (unsigned i = 0; i < guest->regions->len; i++) {
        if (get_range(guest, i, &range)) {
            thread_pool_submit_co(unmerge, &range);
        }
    }
}

void qemu_halite_merge_resume(const HaliteGuest *guest)
{
    struct iovec range;

    for (unsigned i = 0; i < guest->regions->len; i++) {
        if (get_range(guest, i, &range)) {
            qemu_madvise(range.iov_base, range.iov_len, QEMU_MADV_MERGEABLE);
        }
    }
}
