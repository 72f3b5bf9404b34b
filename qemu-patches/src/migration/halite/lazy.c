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
#include "plugin.h"

#include <halite/read/verify.h>

#define HALITE_POLL_NS (5 * SCALE_MS)

static struct {
    struct halite_restore *restore;
    Halite *object;
    HaliteGuest *guest;
    VMChangeStateEntry *vm_state;   /* Set once the devices are loaded */
    Error *blocker;
    int stray_pidfd;
} lazy = { .stray_pidfd = -1 };

static void halite_lazy_warn(const char *message)
{
    warn_report("halite: %s", message);
}

/*
 * The thread that waits for the page may hold the BQL, and unregistering
 * would give it zeros, so there is no orderly way out.
 */
static void halite_lazy_fatal(const char *message)
{
    error_report("halite: the guest needs memory that is lost: %s", message);
    _exit(EXIT_FAILURE);
}

static void halite_lazy_vm_state(void *opaque, bool running, RunState rs)
{
    if (running) {
        halite_restore_guest_runs(lazy.restore);
    }
}

static void halite_stray_worker_gone(void *opaque)
{
    qemu_set_fd_handler(lazy.stray_pidfd, NULL, NULL, NULL);
    close(lazy.stray_pidfd);
    lazy.stray_pidfd = -1;
    ram_block_discard_disable(false);
}

bool halite_lazy_has_stray_worker(void)
{
    GPollFD fd = { .fd = lazy.stray_pidfd, .events = G_IO_IN };

    if (lazy.stray_pidfd >= 0 && g_poll(&fd, 1, 0) > 0) {
        halite_stray_worker_gone(NULL);
    }
    return lazy.stray_pidfd >= 0;
}

static void halite_lazy_release(void)
{
    g_clear_pointer(&lazy.restore, halite_restore_free);
    g_clear_pointer(&lazy.guest, halite_guest_free);
    g_clear_pointer(&lazy.vm_state, qemu_del_vm_change_state_handler);
    g_clear_pointer(&lazy.object, object_unref);
    migrate_del_blocker(&lazy.blocker);
    if (lazy.stray_pidfd >= 0) {
        qemu_set_fd_handler(lazy.stray_pidfd, halite_stray_worker_gone, NULL,
                            NULL);
    } else {
        ram_block_discard_disable(false);
    }
}

static void halite_lazy_complete(void)
{
    struct halite_trace order = { };
    struct halite_error ignored;    /* It would cost only order */

    halite_restore_order(lazy.restore, &order, &ignored);
    halite_save_carry_order(&order, lazy.guest->machine);
    lazy.stray_pidfd = halite_restore_take_stray_worker(lazy.restore);
    halite_collapse_start(g_steal_pointer(&lazy.guest), NULL);
    halite_restore_set_status(HALITE_STATUS_COMPLETED, NULL);
    halite_lazy_release();
}

static void halite_lazy_changed_bh(void *opaque)
{
    struct halite_restore_status status;
    const char *cause = status.engine.error.message;

    if (!lazy.vm_state) {
        return;
    }
    halite_restore_status(lazy.restore, &status);
    if (status.engine.state == HALITE_ENGINE_DONE) {
        halite_lazy_complete();
    } else if (status.engine.state == HALITE_ENGINE_DAMAGED &&
               halite_restore_info()->status != HALITE_STATUS_FAILED) {
        error_report("halite: part of the guest's memory is lost, and QEMU "
                     "will exit if the guest needs it: %s", cause);
        halite_restore_set_status(HALITE_STATUS_FAILED, cause);
        /* This fails only under a migration, which is waiting and will fail */
        error_setg(&lazy.blocker, "Part of guest memory is lost: %s", cause);
        migrate_add_blocker_internal(&lazy.blocker, NULL);
    }
}

static void halite_lazy_changed(void *opaque)
{
    aio_bh_schedule_oneshot(iohandler_get_aio_context(),
                            halite_lazy_changed_bh, NULL);
}

bool halite_lazy_is_active(void)
{
    return lazy.restore;
}

int halite_lazy_finish(Error **errp)
{
    if (!lazy.restore) {
        return 1;
    }
    if (halite_restore_info()->status == HALITE_STATUS_FAILED) {
        error_setg(errp, "Part of guest memory is lost: %s",
                   halite_restore_info()->cause);
        return -1;
    }
    halite_restore_hurry(lazy.restore);
    return 0;
}

void halite_lazy_update_info(HaliteRestoreInfo *info)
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

static int halite_lazy_verify(void *opaque)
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

static bool coroutine_fn halite_lazy_start(Halite *h, Error **errp)
{
    const struct halite_machine *image =
        halite_reader_machine(halite_restore_reader(lazy.restore));
    struct halite_error err;

    lazy.guest = halite_guest_new_for_image(image, errp);
    if (!lazy.guest) {
        return false;
    }
    if ((h->verify && thread_pool_submit_co(halite_lazy_verify, &err) < 0) ||
        !halite_restore_start(lazy.restore,
                              halite_guest_ram(lazy.guest).mappings,
                              halite_guest_cpu_threads(lazy.guest), &err)) {
        return halite_propagate(errp, &err);
    }
    if (!halite_devices_load(image, errp)) {
        return false;
    }
    /* The guest must not depend on more than a lease can protect */
    while (h->restore == HALITE_RESTORE_MODE_AUTO && h->fill &&
           !halite_restore_can_outrun_writer(lazy.restore)) {
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, HALITE_POLL_NS);
    }
    return true;
}

bool coroutine_fn halite_lazy_load(Halite *h, int fd, bool *try_eager,
                                   Error **errp)
{
    struct halite_restore_options options = {
        .daemon = halite_get_daemon(h),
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
        .changed = halite_lazy_changed,
        .warn = halite_lazy_warn,
        .fatal = halite_lazy_fatal,
    };
    struct halite_error err;

    lazy.restore = halite_restore_new(fd, lseek(fd, 0, SEEK_CUR), &options,
                                      try_eager, &err);
    if (!lazy.restore) {
        return halite_propagate(errp, &err);
    }
    /* halite_ram_can_be_lazy() has seen that nothing objects */
    ram_block_discard_disable(true);
    lazy.object = HALITE(object_ref(h));
    if (!halite_lazy_start(h, errp)) {
        halite_lazy_release();
        return false;
    }
    lazy.vm_state = qemu_add_vm_change_state_handler(halite_lazy_vm_state,
                                                     NULL);
    halite_lazy_changed(NULL);
    return true;
}
