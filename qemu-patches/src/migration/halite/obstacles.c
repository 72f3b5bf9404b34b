/*
 * What keeps a save or restore from being lazy
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block-global-state.h"
#include "block/block-io.h"
#include "exec/memory.h"
#include "exec/ram_addr.h"
#include "hw/core/cpu.h"
#include "migration/misc.h"
#include "qapi/error.h"
#include "qemu/rcu_queue.h"
#include "system/cpus.h"
#include "system/system.h"
#include "../ram.h"
#include "backing.h"
#include "daemon.h"
#include "obstacles.h"
#include "vcpu.h"
#include "vhost-user.h"

static bool ram_is_shared(void)
{
    RAMBlock *rb;

    RCU_READ_LOCK_GUARD();
    RAMBLOCK_FOREACH_MIGRATABLE(rb) {
        if (qemu_ram_is_shared(rb)) {
            return true;
        }
    }
    return false;
}

static int find_sharing_device(Object *obj, void *opaque)
{
    /* Blobs reach the display through udmabuf, which fills holes with zeros */
    if (object_dynamic_cast(obj, "ivshmem-common") ||
        object_dynamic_cast(obj, "x-pci-proxy-dev") ||
        (object_dynamic_cast(obj, "virtio-gpu-device") &&
         object_property_get_bool(obj, "blob", NULL))) {
        *(const char **)opaque = object_get_typename(obj);
        return true;
    }
    return false;
}

/* What hands the files of RAM to others, and has no word for a fault. */
static const char *find_sharer(void)
{
    BlockDriverState *bs = NULL;
    const char *name = NULL;

    while ((bs = bdrv_next_all_states(bs))) {
        if (!g_strcmp0(bdrv_get_format_name(bs), "virtio-blk-vhost-user")) {
            return bdrv_get_format_name(bs);
        }
    }
    object_child_foreach_recursive(object_get_root(), find_sharing_device,
                                   &name);
    return name;
}

bool qemu_halite_ram_can_be_lazy(Error **errp)
{
    const char *sharer = ram_is_shared() ? find_sharer() : NULL;
    bool several = false;
    RAMBlock *rb;

    RCU_READ_LOCK_GUARD();
    RAMBLOCK_FOREACH_MIGRATABLE(rb) {
        if (!qemu_halite_backing_can_be_lazy(rb, errp)) {
            return false;
        }
    }
    if (sharer) {
        error_setg(errp, "guest RAM is shared with another process through "
                   "%s; lazy saves and restores need that removed", sharer);
    } else if (should_mlock(mlock_state)) {
        error_setg(errp, "guest RAM is locked; lazy saves and restores need "
                   "mem-lock=off");
    } else if (qemu_halite_daemon_has_old_worker()) {
        error_setg(errp, "a frozen worker of halited could still write to "
                   "guest RAM; kill that process, or restart halited");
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

bool qemu_halite_writes_can_be_held(Error **errp)
{
    if (ram_is_shared() && qemu_halite_vhost_user_exists()) {
        error_setg(errp, "a vhost-user back end can write to guest RAM at "
                   "any time, so the guest stays stopped during a save; "
                   "restores are still lazy");
        return false;
    }
    return true;
}

bool qemu_halite_vcpus_allow_lazy(Error **errp)
{
    CPUState *cs;

    cpu_synchronize_all_states();
    CPU_FOREACH(cs) {
        const char *why = qemu_halite_vcpu_why_pinned(cs);

        if (why) {
            error_setg(errp, "a vCPU %s, for which KVM pins guest RAM, so "
                       "the guest cannot run during a save", why);
            return false;
        }
    }
    return true;
}
