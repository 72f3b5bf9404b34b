/*
 * The one save or trace under way, whichever command started it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block.h"
#include "exec/memory.h"
#include "qapi/error.h"
#include "qapi/qapi-events-halite.h"
#include "qemu/main-loop.h"
#include "qemu/rcu.h"
#include "system/reset.h"
#include "system/runstate.h"
#include "collapse.h"
#include "daemon.h"
#include "devices.h"
#include "error.h"
#include "guest.h"
#include "hooks.h"
#include "lazy.h"
#include "obstacles.h"
#include "order.h"
#include "save.h"
#include "vcpu.h"
#include "vhost-user.h"

static struct {
    HaliteSaveInfo info;
    RunState *resume_state;

    /* While a save is under way */
    struct halite_save *save;
    HaliteGuest *guest;
    struct halite_trace known_order;
    VMChangeStateEntry *vm_state;
    int64_t started_us;
    int uffd_holder_fd;         /* While frozen; or -1 */
    bool traces;
    bool frozen;                /* RAM is set aside, not read in place */
    const char *torn;           /* What happened that spoilt it */
} state;

static void save_tear(const char *how)
{
    state.torn = how;
    halite_save_cancel(state.save);
}

/* "cont" is refused while RAM is read in place, but a debugger is not. */
static void save_vm_state(void *opaque, bool running, RunState rs)
{
    if (running && state.frozen) {
        halite_save_guest_runs(state.save);
    } else if (running && !halite_save_is_over(state.save)) {
        save_tear("the guest was resumed");
    }
}

/* A reset rewrites ROMs and RAM under a save that reads them in place. */
static void save_reset(void *opaque)
{
    save_tear("the guest was reset");
}

void qemu_halite_save_lose_shared_ram(void)
{
    struct halite_ram ram;

    if (state.save && state.info.kind != HALITE_SAVE_KIND_TRACE &&
        !halite_save_is_over(state.save)) {
        ram = qemu_halite_guest_ram(state.guest);
        if (halite_ram_is_shared(&ram)) {
            save_tear("a vhost-user back end connected");
        }
    }
}

/*
 * Devices such as virtio-serial write to the RAM of a stopped guest when their
 * host side stirs, and the device state that was saved knows nothing of it.
 */
static bool save_confirm(void *opaque, struct halite_error *err)
{
    bool dirty;

    rcu_register_thread();
    bql_lock();
    dirty = state.torn || qemu_halite_guest_take_dirty(state.guest);
    bql_unlock();
    rcu_unregister_thread();
    return !dirty ||
           halite_fail(err, HALITE_IO, "a device wrote to the stopped guest's "
                       "memory during the save; save it again");
}

int qemu_halite_save_open_uffd(Halite *h, HaliteSaveKind kind, Error **errp)
{
    /* A trace keeps no instant, so others may write as they like */
    if (!qemu_halite_ram_can_be_lazy(errp) ||
        (kind != HALITE_SAVE_KIND_TRACE &&
         !qemu_halite_writes_can_be_held(errp))) {
        return -1;
    }
    return qemu_halite_daemon_new_uffd(h, errp);
}

/* The last resort: what changed since the save was prepared rules out more. */
static bool finish_restore(Error **errp)
{
    return qemu_halite_lazy_finish(errp) >= 0 && qemu_halite_lazy_wait(errp);
}

static bool start_frozen(Halite *h, struct halite_save_request request,
                         Error **errp)
{
    struct halite_daemon daemon = qemu_halite_daemon_get(h);
    struct halite_error err;

    if (!qemu_halite_vcpus_allow_lazy(errp)) {
        return false;
    }
    /* A balloon's discard would be undone, or would leave a hole to refill */
    if (ram_block_discard_disable(true) < 0) {
        error_setg(errp, "a device such as virtio-mem discards guest RAM; "
                   "lazy saves need it removed");
        return false;
    }
    request.restore = qemu_halite_lazy_suspend(state.guest);
    if (!request.restore && !finish_restore(errp)) {
        ram_block_discard_disable(false);
        return false;
    }
    state.save = halite_save_start(&request, &err);
    if (!state.save) {
        ram_block_discard_disable(false);
        return qemu_halite_propagate(errp, &err);
    }
    if (request.trace_ms) {
        qemu_halite_vcpu_forget_code();
    }
    state.uffd_holder_fd = request.guest_stopped || request.restore ? -1 :
        halite_client_hold_uffd(&daemon, request.uffd, &request.ram);
    state.frozen = true;
    return true;
}

static bool start_in_place(struct halite_save_request request, Error **errp)
{
    struct halite_error err;

    if (!finish_restore(errp) ||
        !memory_global_dirty_log_start(GLOBAL_DIRTY_MIGRATION, errp)) {
        return false;
    }
    qemu_halite_guest_take_dirty(state.guest);
    request.uffd = -1;
    request.confirm = save_confirm;
    state.save = halite_save_start(&request, &err);
    if (!state.save) {
        memory_global_dirty_log_stop(GLOBAL_DIRTY_MIGRATION);
        return qemu_halite_propagate(errp, &err);
    }
    state.frozen = false;
    qemu_register_reset(save_reset, NULL);
    return true;
}

/* Leaves in *why_stopped what kept a save that was to be lazy from it. */
static bool capture(const HaliteSaveArgs *args, Error **why_stopped,
                    Error **errp)
{
    Halite *h = qemu_halite_get(errp);
    bool only_trace = args->kind == HALITE_SAVE_KIND_TRACE;
    struct halite_save_request request;

    state.guest = h ? qemu_halite_guest_new(errp) : NULL;
    if (!state.guest) {
        return false;
    }
    /* Devices come first: saving one may write to RAM */
    if (!only_trace && !(qemu_halite_vhost_user_is_quiet(errp) &&
                         qemu_halite_devices_save(state.guest->machine, errp) &&
                         qemu_halite_guest_describe(state.guest, errp))) {
        return false;
    }
    qemu_halite_order_get(&state.known_order, state.guest->machine);

    request = (struct halite_save_request) {
        .ram = qemu_halite_guest_ram(state.guest),
        .uffd = args->uffd,
        .guest_stopped = args->kind == HALITE_SAVE_KIND_MIGRATE,
        .fd = args->fd,
        .output = args->output,
        .pack.layout = qemu_halite_get_layout(h),
        .pack.parent = args->tmpl,
        .increment = args->increment,
        .known_order = &state.known_order,
        .cpu_threads = qemu_halite_guest_cpu_threads(state.guest),
        .trace_ms = args->trace_ms,
        .throttle = h->throttle,
        .done = args->done,
        .opaque = args->opaque,
    };
    if (only_trace) {
        return start_frozen(h, request, errp);
    }
    return (args->uffd >= 0 && start_frozen(h, request, why_stopped)) ||
           start_in_place(request, errp);
}

static void save_release(void)
{
    g_clear_pointer(&state.save, halite_save_free);
    g_clear_pointer(&state.guest, qemu_halite_guest_free);
    halite_trace_clear(&state.known_order);
    qemu_halite_collapse_resume();
}

bool qemu_halite_save_begin(const HaliteSaveArgs *args, bool *lazy,
                            Error **errp)
{
    g_autoptr(Error) why_stopped = NULL;
    bool ok;

    assert(!state.save && !runstate_is_running());
    qemu_halite_collapse_interrupt();

    bdrv_drain_all_begin();
    ok = capture(args, &why_stopped, errp);
    bdrv_drain_all_end();
    if (!ok) {
        save_release();
        return false;
    }

    qemu_halite_use_begin();
    state.vm_state = qemu_add_vm_change_state_handler(save_vm_state, NULL);
    *lazy = state.frozen && args->kind != HALITE_SAVE_KIND_MIGRATE;
    state.started_us = args->stopped_at_us;
    state.traces = args->trace_ms > 0;
    state.torn = NULL;
    g_free(state.info.cause);
    g_free(state.info.reason);
    state.info = (HaliteSaveInfo){
        .status = HALITE_STATUS_ACTIVE,
        .has_kind = true,
        .kind = args->kind,
        .has_mode = true,
        .mode = *lazy ? HALITE_SAVE_MODE_LAZY : HALITE_SAVE_MODE_STOPPED,
        .reason = g_strdup(why_stopped ? error_get_pretty(why_stopped)
                                       : args->reason),
    };
    qapi_event_send_halite_save(state.info.status, NULL);
    return true;
}

void qemu_halite_save_end_pause(void)
{
    state.info.pause_us = g_get_monotonic_time() - state.started_us;
}

static void save_update_info(void)
{
    struct halite_save_stats stats = halite_save_stats(state.save);
    HaliteSaveInfo *info = &state.info;
    uint64_t left = stats.pack.total_pages - stats.pack.done_pages;

    info->tracing = stats.tracing;
    info->elapsed_ms = (g_get_monotonic_time() - state.started_us) / 1000;
    info->total_bytes = stats.pack.total_pages * HALITE_PAGE_BYTES;
    info->remaining_bytes =
        info->kind == HALITE_SAVE_KIND_TRACE ? 0 : left * HALITE_PAGE_BYTES;
    info->image_bytes = stats.pack.image_bytes;
    info->traced_bytes = stats.pack.traced_pages * HALITE_PAGE_BYTES;
    info->has_borrowed_bytes = stats.pack.borrowed_pages;
    info->borrowed_bytes = stats.pack.borrowed_pages * HALITE_PAGE_BYTES;
    info->reused_bytes = stats.pack.reused_pages * HALITE_PAGE_BYTES;
    info->faults = stats.faults.count;
    info->fault_mean_us = stats.faults.total_us / MAX(stats.faults.count, 1);
    info->fault_max_us = stats.faults.max_us;
}

bool qemu_halite_save_end(Error **errp)
{
    struct halite_trace order = { };
    struct halite_error err;
    bool ok = halite_save_wait(state.save, &order, &err);

    if (state.torn && !ok) {
        ok = halite_fail(&err, HALITE_CANCELLED,
                         "%s during the save; save the guest again",
                         state.torn);
    }
    save_update_info();
    if (state.traces && order.count) {
        qemu_halite_order_set(&order, state.guest->machine);
    }
    halite_trace_clear(&order);

    g_clear_pointer(&state.vm_state, qemu_del_vm_change_state_handler);
    if (state.frozen) {
        uint64_t *sparse = halite_save_sparse_chunks(state.save);

        if (state.uffd_holder_fd >= 0) {
            close(state.uffd_holder_fd);
        }
        ram_block_discard_disable(false);
        /* A restore that goes on will see to huge pages when it ends */
        if (sparse && !qemu_halite_lazy_is_active()) {
            qemu_halite_collapse_start(g_steal_pointer(&state.guest), sparse);
        }
        free(sparse);
    } else {
        qemu_unregister_reset(save_reset, NULL);
        memory_global_dirty_log_stop(GLOBAL_DIRTY_MIGRATION);
    }
    if (state.info.mode == HALITE_SAVE_MODE_STOPPED) {
        qemu_halite_save_end_pause();
    }
    save_release();
    qemu_halite_use_end();

    state.info.status = ok ? HALITE_STATUS_COMPLETED : HALITE_STATUS_FAILED;
    state.info.cause = ok ? NULL : g_strdup(err.message);
    qapi_event_send_halite_save(state.info.status, state.info.cause);
    return ok || qemu_halite_propagate(errp, &err);
}

struct halite_save *qemu_halite_save_current(void)
{
    return state.save;
}

void qemu_halite_save_get_info(HaliteSaveInfo *info)
{
    if (state.save) {
        save_update_info();
    }
    *info = state.info;
    info->cause = g_strdup(info->cause);
    info->reason = g_strdup(info->reason);
}

void qemu_halite_stop_record_in(RunState *variable)
{
    state.resume_state = variable;
}

/*
 * QEMU drops requests to stop a guest that is stopped already, which does
 * little harm in the last moments of a migration.  But a save can hold the
 * guest for minutes, and then resumes it.
 */
void qemu_halite_vm_stop(RunState request)
{
    /* As ever, only the first of several reasons to stop counts */
    if (!state.resume_state || !runstate_is_live(*state.resume_state) ||
        !runstate_check(RUN_STATE_FINISH_MIGRATE)) {
        return;
    }
    switch (request) {
    case RUN_STATE_PAUSED:
    case RUN_STATE_DEBUG:   /* There is no way there from finish-migrate */
        *state.resume_state = RUN_STATE_PAUSED;
        break;
    /* The guest can ask for these just before the save stops it */
    case RUN_STATE_GUEST_PANICKED:
    case RUN_STATE_INTERNAL_ERROR:
    case RUN_STATE_IO_ERROR:
    case RUN_STATE_SHUTDOWN:
    case RUN_STATE_WATCHDOG:
        *state.resume_state = request;
        break;
    default:
        break;
    }
}
