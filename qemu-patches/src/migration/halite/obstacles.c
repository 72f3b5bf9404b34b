/*
 * What keeps a save or restore from being lazy
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "exec/memory.h"
#include "exec/ram_addr.h"
#include "hw/core/cpu.h"
#include "migration/misc.h"
#include "qapi/error.h"
#include "qemu/rcu_queue.h"
#include "system/cpus.h"
#include "system/system.h"
#include "../ram.h"
#include "daemon.h"
#include "guest.h"
#include "obstacles.h"
#include "vcpu.h"

bool qemu_halite_ram_can_be_lazy(Error **errp)
{
    bool several = false;
    RAMBlock *rb;

    RCU_READ_LOCK_GUARD();
    RAMBLOCK_FOREACH_MIGRATABLE(rb) {
        if (!qemu_halite_block_is_anonymous(rb)) {
            error_setg(errp, "RAM block \"%s\" is %s; lazy saves and restores "
                       "need private anonymous memory", rb->idstr,
                       rb->page_size > HALITE_PAGE_BYTES ? "hugetlb memory" :
                       qemu_ram_is_shared(rb) ? "shared" : "backed by a file");
            return false;
        }
    }
    if (should_mlock(mlock_state)) {
        error_setg(errp, "guest RAM is locked; lazy saves and restores need "
                   "mem-lock=off");
    } else if (qemu_halite_daemon_has_stray_worker()) {
        error_setg(errp, "a frozen worker of halited could still write to "
                   "guest RAM; kill it");
    } else if (ram_block_discard_is_disabled()) {
        error_setg(errp, "a device such as VFIO pins guest RAM; lazy saves "
                   "and restores need it removed");
    } else if (ram_block_discard_is_required() ||
               object_resolve_path_type("", "hv-balloon", NULL)) {
        error_setg(errp, "virtio-mem or hv-balloon discards guest RAM; "
                   "lazy saves and restores need it removed");
    } else if (object_resolve_path_type("", "vhost-scsi", &several) ||
               several) {
        error_setg(errp, "vhost-scsi writes to guest RAM without pinning it; "
                   "lazy saves and restores need it removed");
    } else {
        return true;
    }
    return false;
}

bool qemu_halite_vcpus_allow_lazy(Error **errp)
{
    CPUState *cs;

    cpu_synchronize_all_states();
    CPU_FOREACH(cs) {
        const char *why = qemu_halite_vcpu_why_pinned(cs);

        if (why) {
            error_setg(errp, "a vCPU %s, for which KVM pins pages", why);
            return false;
        }
    }
    return true;
}
