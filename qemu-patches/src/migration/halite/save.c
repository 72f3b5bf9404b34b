/*
 * The one save or trace under way, whichever command started it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block.h"
#include "exec/memory.h"
#include "hw/core/cpu.h"
#include "qapi/error.h"
#include "qapi/qapi-events-halite.h"
#include "qemu/main-loop.h"
#include "qemu/rcu.h"
#include "system/cpus.h"
#include "system/reset.h"
#include "system/runstate.h"
#include "plugin.h"

/* A trace, and the RAM blocks that its page numbers refer to. */
typedef struct HaliteOrder {
    struct halite_trace trace;
    struct halite_machine *machine;
} HaliteOrder;

static struct {
    HaliteSaveInfo info;
    HaliteOrder recent;         /* From the latest trace */
    HaliteOrder carried;        /* From the restore */

    /* While a save is under way */
    struct halite_save *save;
    HaliteGuest *guest;
    struct halite_trace known_order;
    VMChangeStateEntry *vm_state;
    int64_t started_us;
    bool traces;
    bool torn;
} state;

static void halite_order_set(HaliteOrder *order, struct halite_trace *trace,
                             const struct halite_machine *machine)
{
    struct halite_error ignored;    /* A missing block costs only order */

    halite_trace_take(&order->trace, trace);
    halite_trace_clear(trace);
    halite_machine_free(order->machine);
    order->machine = halite_machine_new("", &ignored);
    for (size_t i = 0; order->machine && i < machine->block_count; i++) {
        halite_machine_add_block(order->machine, machine->blocks[i].name,
                                 machine->blocks[i].page_count *
                                 HALITE_PAGE_BYTES, &ignored);
    }
}

void halite_save_carry_order(struct halite_trace *order,
                             const struct halite_machine *machine)
{
    halite_order_set(&state.carried, order, machine);
}

static void halite_add_known_order(const HaliteOrder *order)
{
    struct halite_error ignored;

    if (order->machine) {
        halite_trace_append(&state.known_order, state.guest->machine,
                            &order->trace, order->machine, &ignored);
    }
}

static void halite_save_vm_state(void *opaque, bool running, RunState rs)
{
    if (running) {
        halite_save_guest_runs(state.save);
    }
}

/* A reset rewrites ROMs and RAM under a save that reads them in place. */
static void halite_save_reset(void *opaque)
{
    state.torn = true;
    halite_save_cancel(state.save);
}

/*
 * Devices such as virtio-serial write to the RAM of a stopped guest when their
 * host side stirs, and the device state that was saved knows nothing of it.
 */
static bool halite_save_confirm(void *opaque, struct halite_error *err)
{
    bool dirty;

    rcu_register_thread();
    bql_lock();
    dirty = state.torn || halite_guest_take_dirty(state.guest);
    bql_unlock();
    rcu_unregister_thread();
    return !dirty ||
           halite_fail(err, HALITE_IO, "a device wrote to the stopped guest's "
                       "memory during the save; save it again");
}

int halite_save_open_uffd(Halite *h, Error **errp)
{
    struct halite_daemon daemon = halite_get_daemon(h);
    struct halite_error err;
    int uffd;

    if (!halite_ram_can_be_lazy(errp)) {
        return -1;
    }
    uffd = halite_client_new_uffd(&daemon, NULL, &err);
    if (uffd < 0) {
        halite_propagate(errp, &err);
    }
    return uffd;
}

static bool halite_cpus_allow_lazy(Error **errp)
{
    CPUState *cs;

    cpu_synchronize_all_states();
    CPU_FOREACH(cs) {
        if (halite_cpu_is_nested(cs)) {
            error_setg(errp, "a vCPU is running a nested guest, for which KVM "
                       "pins pages");
            return false;
        }
    }
    return true;
}

static bool halite_start_frozen(struct halite_save_request request,
                                Error **errp)
{
    struct halite_error err;

    if (!halite_cpus_allow_lazy(errp)) {
        return false;
    }
    /* A balloon's discard would be undone, or would leave a hole to refill */
    if (ram_block_discard_disable(true) < 0) {
        error_setg(errp, "a device needs to discard guest RAM");
        return false;
    }
    state.save = halite_save_start(&request, &err);
    if (!state.save) {
        ram_block_discard_disable(false);
        return halite_propagate(errp, &err);
    }
    if (request.trace_ms) {
        halite_cpu_forget_code();
    }
    state.vm_state = qemu_add_vm_change_state_handler(halite_save_vm_state,
                                                      NULL);
    return true;
}

static bool halite_start_in_place(struct halite_save_request request,
                                  Error **errp)
{
    struct halite_error err;

    if (!memory_global_dirty_log_start(GLOBAL_DIRTY_MIGRATION, errp)) {
        return false;
    }
    halite_guest_take_dirty(state.guest);
    request.uffd = -1;
    request.confirm = halite_save_confirm;
    state.save = halite_save_start(&request, &err);
    if (!state.save) {
        memory_global_dirty_log_stop(GLOBAL_DIRTY_MIGRATION);
        return halite_propagate(errp, &err);
    }
    qemu_register_reset(halite_save_reset, NULL);
    return true;
}

/* Leaves in *why_stopped what kept a save that was to be lazy from it. */
static bool halite_capture(const HaliteSaveArgs *args, Error **why_stopped,
                           Error **errp)
{
    Halite *h = halite_get(errp);
    bool only_trace = args->kind == HALITE_SAVE_KIND_TRACE;
    struct halite_save_request request;

    state.guest = h ? halite_guest_new(errp) : NULL;
    if (!state.guest) {
        return false;
    }
    /* Devices come first: saving one may write to RAM */
    if (!only_trace && !(halite_devices_save(state.guest->machine, errp) &&
                         halite_guest_describe(state.guest, errp))) {
        return false;
    }
    halite_add_known_order(&state.recent);
    halite_add_known_order(&state.carried);

    request = (struct halite_save_request) {
        .ram = halite_guest_ram(state.guest),
        .uffd = args->uffd,
        .guest_stopped = args->kind == HALITE_SAVE_KIND_MIGRATE,
        .fd = args->fd,
        .output = args->output,
        .pack.layout = halite_get_layout(h),
        .known_order = &state.known_order,
        .cpu_threads = halite_guest_cpu_threads(state.guest),
        .trace_ms = args->trace_ms,
        .throttle = h->throttle,
        .done = args->done,
        .opaque = args->opaque,
    };
    if (only_trace) {
        return halite_start_frozen(request, errp);
    }
    return (args->uffd >= 0 && halite_start_frozen(request, why_stopped)) ||
           halite_start_in_place(request, errp);
}

static void halite_save_release(void)
{
    g_clear_pointer(&state.save, halite_save_free);
    g_clear_pointer(&state.guest, halite_guest_free);
    halite_trace_clear(&state.known_order);
}

bool halite_save_begin(const HaliteSaveArgs *args, bool *lazy, Error **errp)
{
    g_autoptr(Error) why_stopped = NULL;
    bool ok;

    assert(!state.save && !runstate_is_running());
    halite_collapse_stop();

    bdrv_drain_all_begin();
    ok = halite_capture(args, &why_stopped, errp);
    bdrv_drain_all_end();
    if (!ok) {
        halite_save_release();
        return false;
    }

    *lazy = state.vm_state && args->kind != HALITE_SAVE_KIND_MIGRATE;
    state.started_us = args->stopped_at_us;
    state.traces = args->trace_ms > 0;
    state.torn = false;
    g_free(state.info.cause);
    g_free(state.info.reason);
    state.info = (HaliteSaveInfo) {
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

void halite_save_end_pause(void)
{
    state.info.pause_us = g_get_monotonic_time() - state.started_us;
}

static void halite_save_update_info(void)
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
    info->faults = stats.faults.count;
    info->fault_mean_us = stats.faults.total_us / MAX(stats.faults.count, 1);
    info->fault_max_us = stats.faults.max_us;
}

bool halite_save_end(Error **errp)
{
    struct halite_trace traced = { };
    struct halite_error err;
    bool ok = halite_save_wait(state.save, &traced, &err);

    if (state.torn && !ok) {
        ok = halite_fail(&err, HALITE_CANCELLED,
                         "the guest was reset during the save; save it again");
    }
    halite_save_update_info();
    if (state.traces && traced.count) {
        halite_order_set(&state.recent, &traced, state.guest->machine);
    }
    halite_trace_clear(&traced);

    if (state.vm_state) {
        uint64_t *sparse = halite_save_sparse_chunks(state.save);

        g_clear_pointer(&state.vm_state, qemu_del_vm_change_state_handler);
        ram_block_discard_disable(false);
        halite_collapse_start(g_steal_pointer(&state.guest), sparse);
    } else {
        qemu_unregister_reset(halite_save_reset, NULL);
        memory_global_dirty_log_stop(GLOBAL_DIRTY_MIGRATION);
    }
    if (state.info.mode == HALITE_SAVE_MODE_STOPPED) {
        halite_save_end_pause();
    }
    halite_save_release();

    state.info.status = ok ? HALITE_STATUS_COMPLETED : HALITE_STATUS_FAILED;
    state.info.cause = ok ? NULL : g_strdup(err.message);
    qapi_event_send_halite_save(state.info.status, state.info.cause);
    return ok || halite_propagate(errp, &err);
}

struct halite_save *halite_save_current(void)
{
    return state.save;
}

void halite_save_get_info(HaliteSaveInfo *info)
{
    if (state.save) {
        halite_save_update_info();
    }
    *info = state.info;
    info->cause = g_strdup(info->cause);
    info->reason = g_strdup(info->reason);
}
