/*
 * A restore that goes on while the guest runs
 *
 * It outlives the incoming migration, so QEMU's own guards are off and this
 * file holds what they would: RAM is referenced and cannot be discarded.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/thread-pool.h"
#include "exec/memory.h"
#include "migration/blocker.h"
#include "qapi/error.h"
#include "qemu/coroutine.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "system/runstate.h"
#include "collapse.h"
#include "daemon.h"
#include "devices.h"
#include "error.h"
#include "guest.h"
#include "lazy.h"
#include "order.h"
#include "restore-info.h"

#include <halite/base/io.h>
#include <halite/host/numa.h>
#include <halite/read/verify.h>
#include <restore-daemon/client/restore.h>

#define HALITE_POLL_NS (5 * SCALE_MS)

static struct {
    struct halite_restore *restore;
    Halite *object;
    HaliteGuest *guest;
    struct halite_numa_binding *numa;
    VMChangeStateEntry *vm_state;   /* Set once the devices are loaded */
    Error *blocker;
} lazy;

static void lazy_warn(const char *message)
{
    warn_report("halite: %s", message);
}

/*
 * The thread that waits for the page may hold the BQL, and unregistering
 * would give it zeros, so there is no orderly way out.
 */
static void lazy_fatal(const char *message)
{
    error_report("halite: the guest needs memory that is lost: %s", message);
    _exit(EXIT_FAILURE);
}

static void lazy_vm_state(void *opaque, bool running, RunState rs)
{
    if (running) {
        halite_restore_guest_runs(lazy.restore);
    }
}

static void lazy_release(void)
{
    g_clear_pointer(&lazy.restore, halite_restore_free);
    g_clear_pointer(&lazy.numa, halite_numa_binding_free);
    g_clear_pointer(&lazy.guest, qemu_halite_guest_free);
    g_clear_pointer(&lazy.vm_state, qemu_del_vm_change_state_handler);
    g_clear_pointer(&lazy.object, object_unref);
    migrate_del_blocker(&lazy.blocker);
    ram_block_discard_disable(false);
}

static void lazy_complete(void)
{
    struct halite_trace order = { };
    struct halite_error ignored;    /* It would cost only order */

    halite_restore_order(lazy.restore, &order, &ignored);
    qemu_halite_order_set_carried(&order, lazy.guest->machine);
    qemu_halite_daemon_watch_stray_worker(
        halite_restore_take_stray_worker(lazy.restore));
    g_clear_pointer(&lazy.numa, halite_numa_binding_free);
    qemu_halite_collapse_start(g_steal_pointer(&lazy.guest), NULL);
    qemu_halite_restore_set_status(HALITE_STATUS_COMPLETED, NULL);
    lazy_release();
}

static void lazy_changed_bh(void *opaque)
{
    struct halite_restore_status status;
    const char *cause = status.engine.error.message;

    if (!lazy.vm_state) {
        return;
    }
    halite_restore_status(lazy.restore, &status);
    if (status.engine.state == HALITE_ENGINE_DONE) {
        lazy_complete();
    } else if (status.engine.state == HALITE_ENGINE_DAMAGED &&
               qemu_halite_restore_info()->status != HALITE_STATUS_FAILED) {
        error_report("halite: part of the guest's memory is lost, and QEMU "
                     "will exit if the guest needs it: %s", cause);
        qemu_halite_restore_set_status(HALITE_STATUS_FAILED, cause);
        /* This fails only under a migration, which is waiting and will fail */
        error_setg(&lazy.blocker, "Part of guest memory is lost: %s", cause);
        migrate_add_blocker_internal(&lazy.blocker, NULL);
    }
}

static void lazy_changed(void *opaque)
{
    aio_bh_schedule_oneshot(iohandler_get_aio_context(), lazy_changed_bh, NULL);
}

bool qemu_halite_lazy_is_active(void)
{
    return lazy.restore;
}

int qemu_halite_lazy_finish(Error **errp)
{
    if (!lazy.restore) {
        return 1;
    }
    if (qemu_halite_restore_info()->status == HALITE_STATUS_FAILED) {
        error_setg(errp, "Part of guest memory is lost: %s",
                   qemu_halite_restore_info()->cause);
        return -1;
    }
    halite_restore_hurry(lazy.restore);
    return 0;
}

static void lazy_update_info(HaliteRestoreInfo *info)
{
    struct halite_restore_status status;
    const struct halite_engine_stats *stats = &status.engine.stats;

    if (!lazy.restore) {
        return;
    }
    halite_restore_status(lazy.restore, &status);
    g_free(info->reason);
    info->reason = status.daemon_error.code == HALITE_OK ? NULL :
                   g_strdup(status.daemon_error.message);
    info->has_engine = true;
    info->engine = status.in_daemon ? HALITE_ENGINE_DAEMON : HALITE_ENGINE_QEMU;
    info->has_worker_pid = status.worker_pid;
    info->worker_pid = status.worker_pid;
    info->leased = status.leased;
    info->recording = status.engine.recording;
    info->total_bytes = status.block_bytes;
    info->read_bytes = stats->read_bytes;
    info->reads = stats->reads;
    info->blocks = status.block_count;
    info->installed_blocks = stats->installed_blocks;
    info->demand_blocks = stats->demand_blocks;
    info->lost_blocks = stats->lost_blocks;
    info->installed_pages = stats->installed_pages;
    info->faults = stats->faults.count;
    info->zero_faults = stats->zero_faults;
    info->fault_mean_us = stats->faults.total_us / MAX(stats->faults.count, 1);
    info->fault_max_us = stats->faults.max_us;
}

static int lazy_verify(void *opaque)
{
    uint64_t since_us = 0;

    while (!halite_verify(halite_restore_reader(lazy.restore), NULL, opaque)) {
        if (!halite_read_should_retry(opaque, lazy.object->retry_ms,
                                      &since_us)) {
            return -1;
        }
    }
    return 0;
}

static bool coroutine_fn lazy_start(Halite *h, Error **errp)
{
    const struct halite_machine *image =
        halite_reader_machine(halite_restore_reader(lazy.restore));
    struct halite_error err;
    struct halite_ram ram;

    lazy.guest = qemu_halite_guest_new_for_image(image, errp);
    if (!lazy.guest) {
        return false;
    }
    ram = qemu_halite_guest_ram(lazy.guest);
    lazy.numa = halite_numa_binding_new(&ram, &err);
    if (!lazy.numa ||
        (h->verify && thread_pool_submit_co(lazy_verify, &err) < 0) ||
        !halite_restore_start(lazy.restore, ram.mappings,
                              qemu_halite_guest_cpu_threads(lazy.guest),
                              &err)) {
        return qemu_halite_propagate(errp, &err);
    }
    if (!qemu_halite_devices_load(image, errp)) {
        return false;
    }
    /* The guest must not depend on more than a lease can protect */
    while (h->restore == HALITE_RESTORE_MODE_AUTO && h->fill &&
           !halite_restore_can_outrun_writer(lazy.restore)) {
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, HALITE_POLL_NS);
    }
    return true;
}

bool coroutine_fn qemu_halite_lazy_load(Halite *h, int fd, bool *try_eager,
                                        Error **errp)
{
    struct halite_restore_options options = {
        .daemon = qemu_halite_daemon_get(h),
        .engine = {
            .fill = h->fill,
            .readahead = h->readahead,
            .throttle = h->throttle,
            .retry_ms = h->retry_ms,
        },
        .io_uring = h->io_uring,
        .require_lease = h->restore == HALITE_RESTORE_MODE_AUTO,
        .record_ms = h->record_ms,
        .trace_path = *h->trace_file ? h->trace_file : NULL,
        .changed = lazy_changed,
        .warn = lazy_warn,
        .fatal = lazy_fatal,
    };
    struct halite_error err;

    lazy.restore = halite_restore_new(fd, lseek(fd, 0, SEEK_CUR), &options,
                                      try_eager, &err);
    if (!lazy.restore) {
        return qemu_halite_propagate(errp, &err);
    }
    qemu_halite_restore_set_update(lazy_update_info);
    /* qemu_halite_ram_can_be_lazy() has seen that nothing objects */
    ram_block_discard_disable(true);
    lazy.object = HALITE(object_ref(h));
    if (!lazy_start(h, errp)) {
        lazy_release();
        return false;
    }
    lazy.vm_state = qemu_add_vm_change_state_handler(lazy_vm_state, NULL);
    lazy_changed(NULL);
    return true;
}
