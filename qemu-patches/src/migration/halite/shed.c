/*
 * Keeping KVM's page tables out of a lazy save's pause
 *
 * When RAM is set aside, KVM drops its mapping of each page that the guest has
 * ever touched.  If it has just done so, the pause is left with only what the
 * guest has touched since.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/thread-pool.h"
#include "qemu/units.h"
#include "system/kvm.h"
#include "daemon.h"
#include "shed.h"

#include <halite/host/uffd.h>

/* The guest's page faults wait for each call */
#define HALITE_SHED_STEP (32 * MiB)

typedef struct HaliteShed {
    struct halite_ram ram;
    int uffd;
} HaliteShed;

/* Without the BQL.  Whatever this fails to do is done in the pause. */
static int shed_ram(void *opaque)
{
    const HaliteShed *shed = opaque;

    for (size_t i = 0; i < shed->ram.machine->block_count; i++) {
        const struct halite_mapping *mapping = &shed->ram.mappings[i];
        size_t bytes =
            shed->ram.machine->blocks[i].page_count * HALITE_PAGE_BYTES;
        bool ok = mapping->anonymous && bytes >= HALITE_HUGE_BYTES;

        for (size_t done = 0; ok && done < bytes; done += HALITE_SHED_STEP) {
            ok = halite_uffd_shed(shed->uffd, (uintptr_t)mapping->host + done,
                                  MIN(HALITE_SHED_STEP, bytes - done));
        }
    }
    return 0;
}

void coroutine_fn qemu_halite_shed_kvm_mappings(const HaliteGuest *guest)
{
    Halite *h = qemu_halite_get(NULL);
    HaliteShed shed = {
        .ram = qemu_halite_guest_ram(guest),
        .uffd = h && kvm_enabled() ? qemu_halite_daemon_new_uffd(h, NULL) : -1,
    };

    if (shed.uffd >= 0) {
        thread_pool_submit_co(shed_ram, &shed);
        close(shed.uffd);
    }
}
