/*
 * Keeping slow work out of a lazy save's pause
 *
 * Before mremap() moves mergeable memory, it undoes all merging.  Even if KSM
 * has never run, Linux 6.1 and 6.12 look up each page for that.  So we have it
 * done before the guest stops.
 *
 * When RAM is set aside, KVM drops its mapping of each page that the guest has
 * ever touched.  If it has just done so, the pause is left with only what the
 * guest has touched since.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/thread-pool.h"
#include "hw/boards.h"
#include "qemu/madvise.h"
#include "qemu/units.h"
#include "system/hostmem.h"
#include "system/kvm.h"
#include "daemon.h"
#include "prepare.h"

#include <halite/host/uffd.h>

/* The guest's page faults wait for each call */
#define HALITE_STEP (32 * MiB)

/* A thread of the pool has this while the coroutine waits for it. */
typedef struct HaliteRange {
    uint8_t *host;
    size_t bytes;
    int uffd;       /* To have KVM unmap it; or -1, to unmerge it */
} HaliteRange;

/* Empty for a RAM block that is too small to be moved. */
static HaliteRange get_range(const HaliteGuest *guest, unsigned index, int uffd)
{
    size_t bytes = guest->machine->blocks[index].page_count * HALITE_PAGE_BYTES;

    return (HaliteRange) { qemu_halite_guest_ram(guest).mappings[index].host,
                           bytes >= HALITE_HUGE_BYTES ? bytes : 0, uffd };
}

static bool is_mergeable(const HaliteGuest *guest, unsigned index)
{
    Object *owner = memory_region_owner(guest->regions->pdata[index]);
    Object *backend = object_dynamic_cast(owner, TYPE_MEMORY_BACKEND);

    return backend ? MEMORY_BACKEND(backend)->merge
                   : machine_mem_merge(current_machine);
}

/* Without the BQL.  Whatever this fails to do is done in the pause. */
static int prepare_range(void *opaque)
{
    const HaliteRange *range = opaque;

    for (size_t done = 0; done < range->bytes; done += HALITE_STEP) {
        uint8_t *host = range->host + done;
        size_t bytes = MIN(HALITE_STEP, range->bytes - done);

        if (range->uffd < 0) {
            qemu_madvise(host, bytes, QEMU_MADV_UNMERGEABLE);
        } else if (!halite_uffd_shed(range->uffd, (uintptr_t)host, bytes)) {
            break;
        }
    }
    return 0;
}

void coroutine_fn qemu_halite_prepare_ram(const HaliteGuest *guest)
{
    Halite *h;
    int uffd;

    for (unsigned i = 0; i < guest->regions->len; i++) {
        HaliteRange range = get_range(guest, i, -1);

        if (range.bytes && is_mergeable(guest, i)) {
            thread_pool_submit_co(prepare_range, &range);
        }
    }
    h = qemu_halite_get(NULL);
    uffd = h && kvm_enabled() ? qemu_halite_daemon_new_uffd(h, NULL) : -1;
    if (uffd < 0) {
        return;
    }
    for (unsigned i = 0; i < guest->regions->len; i++) {
        HaliteRange range = get_range(guest, i, uffd);

        if (range.bytes && qemu_halite_guest_ram(guest).mappings[i].anonymous) {
            thread_pool_submit_co(prepare_range, &range);
        }
    }
    close(uffd);
}

void qemu_halite_prepare_undo(const HaliteGuest *guest)
{
    for (unsigned i = 0; i < guest->regions->len; i++) {
        HaliteRange range = get_range(guest, i, -1);

        if (range.bytes && is_mergeable(guest, i)) {
            qemu_madvise(range.host, range.bytes, QEMU_MADV_MERGEABLE);
        }
    }
}
