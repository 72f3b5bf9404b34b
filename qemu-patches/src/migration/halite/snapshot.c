/*
 * Pausing the guest at a snapshot of its disks
 *
 * libvirt labels the overlays, which can take seconds, and sends "transaction"
 * within one call.  So only QEMU can pause the guest between the two.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "qapi/qapi-commands-halite.h"
#include "qapi/qapi-types-transaction.h"
#include "system/blockdev-notify.h"
#include "system/runstate.h"
#include "object.h"
#include "snapshot.h"

static char *awaited_overlay;

/* While the guest has not run since it was paused here */
static VMChangeStateEntry *vm_state;
static int64_t paused_at_us;

static bool is_awaited(const TransactionAction *action)
{
    BlockDriverState *bs;

    if (action->type != TRANSACTION_ACTION_KIND_BLOCKDEV_SNAPSHOT) {
        return false;
    }
    GRAPH_RDLOCK_GUARD_MAINLOOP();
    bs = bdrv_find_node(action->u.blockdev_snapshot.data->overlay);
    while (bs && !g_str_equal(bs->filename, awaited_overlay)) {
        bs = bdrv_primary_bs(bs);
    }
    return bs;
}

static void snapshot_vm_state(void *opaque, bool running, RunState rs)
{
    if (running) {
        g_clear_pointer(&vm_state, qemu_del_vm_change_state_handler);
    }
}

static void snapshot_transaction(Notifier *notifier, void *data)
{
    TransactionActionList *action = data;

    while (action && !is_awaited(action->value)) {
        action = action->next;
    }
    if (!action) {
        return;
    }
    notifier_remove(notifier);
    g_clear_pointer(&awaited_overlay, g_free);
    if (runstate_is_running()) {
        paused_at_us = g_get_monotonic_time();
        vm_stop(RUN_STATE_PAUSED);
        vm_state = qemu_add_vm_change_state_handler(snapshot_vm_state, NULL);
    }
}

void qmp_halite_pause_at_snapshot(const char *overlay, Error **errp)
{
    static Notifier notifier = { .notify = snapshot_transaction };

    if (!qemu_halite_get(errp)) {
        return;
    }
    if (!awaited_overlay) {
        blockdev_add_transaction_notifier(&notifier);
    }
    g_free(awaited_overlay);
    awaited_overlay = g_strdup(overlay);
}

bool qemu_halite_snapshot_get_pause(uint64_t *pause_us)
{
    *pause_us = vm_state ? g_get_monotonic_time() - paused_at_us : 0;
    return vm_state;
}
