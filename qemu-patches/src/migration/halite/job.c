/*
 * halite-save and halite-trace, from the command until they are over
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block.h"
#include "migration/blocker.h"
#include "migration/global_state.h"
#include "migration/misc.h"
#include "monitor/monitor.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-halite.h"
#include "qemu/coroutine.h"
#include "qemu/cutils.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "system/kvm.h"
#include "system/runstate.h"
#include "../migration.h"
#include "devices.h"
#include "error.h"
#include "hooks.h"
#include "job.h"
#include "lazy.h"
#include "obstacles.h"
#include "prepare.h"
#include "save.h"

#define HALITE_DEFAULT_TRACE_MS 2000
#define HALITE_POLL_US 2000
/* An exit waits for a save for as long as it gets anywhere within this time */
#define HALITE_EXIT_PATIENCE_US (30 * G_USEC_PER_SEC)

typedef struct HaliteJob {
    HaliteSaveArgs args;
    struct halite_increment increment;
    bool lazy;
    RunState old_state;
    Error *blocker;
    QEMUBH *done_bh;

    /* While the command waits for the capture */
    Coroutine *co;
    Error *error;
} HaliteJob;

static HaliteJob *current_job;
static bool exiting;

static void save_job_free(HaliteJob *job)
{
    if (job->args.output) {
        halite_output_free(job->args.output);
    } else if (job->args.fd >= 0) {
        close(job->args.fd);
    }
    if (job->args.uffd >= 0) {
        close(job->args.uffd);
    }
    if (job->increment.hashes_fd >= 0) {
        close(job->increment.hashes_fd);
    }
    if (job->increment.parent_fd >= 0) {
        close(job->increment.parent_fd);
    }
    migrate_del_blocker(&job->blocker);
    qemu_bh_delete(job->done_bh);
    g_free(job);
}
G_DEFINE_AUTOPTR_CLEANUP_FUNC(HaliteJob, save_job_free)

static void save_job_resume(const HaliteJob *job)
{
    qemu_halite_stop_record_in(NULL);
    if (runstate_check(RUN_STATE_FINISH_MIGRATE)) {
        /* There is no way back to "debug" */
        vm_resume(job->old_state == RUN_STATE_DEBUG ? RUN_STATE_PAUSED
                                                    : job->old_state);
    }
}

static void save_job_end(void *opaque)
{
    g_autoptr(HaliteJob) job = g_steal_pointer(&current_job);
    Error *err = NULL;

    /* First, so that whoever sees the event finds the guest as it was */
    if (!job->lazy) {
        save_job_resume(job);
    }
    if (!qemu_halite_save_end(&err)) {
        error_reportf_err(err, "halite: the save failed: ");
    }
}

static void save_job_done(void *opaque)
{
    qemu_bh_schedule(((HaliteJob *)opaque)->done_bh);
}

static HaliteJob *save_job_new(HaliteSaveKind kind, bool has_trace_ms,
                               uint32_t trace_ms)
{
    HaliteJob *job = g_new0(HaliteJob, 1);

    job->args = (HaliteSaveArgs) {
        .kind = kind,
        .fd = -1,
        .uffd = -1,
        .trace_ms = has_trace_ms ? trace_ms : HALITE_DEFAULT_TRACE_MS,
        .done = save_job_done,
        .opaque = job,
    };
    job->increment = (struct halite_increment) { -1, -1 };
    /* Not in the block layer's context, so that no drain runs it */
    job->done_bh = aio_bh_new(iohandler_get_aio_context(), save_job_end, NULL);
    return job;
}

static bool is_idle(Error **errp)
{
    if (exiting) {
        error_setg(errp, "QEMU is exiting");
    } else if (qemu_halite_save_current()) {
        error_setg(errp, "A save or trace is under way; wait for it, or use "
                   "halite-cancel");
    } else if (migration_is_running() || runstate_check(RUN_STATE_SAVE_VM) ||
               runstate_check(RUN_STATE_RESTORE_VM) ||
               runstate_check(RUN_STATE_FINISH_MIGRATE)) {
        error_setg(errp, "A migration or snapshot is under way; wait for it");
    } else if (runstate_check(RUN_STATE_INMIGRATE)) {
        error_setg(errp, "The guest is waiting for an incoming migration; "
                   "save it once that has completed");
    } else if (runstate_check(RUN_STATE_POSTMIGRATE)) {
        error_setg(errp, "The guest has migrated away; use 'cont' to take "
                   "it back first");
    } else if (kvm_hwpoisoned_mem()) {
        error_setg(errp, "Guest memory has a hardware error (a poisoned "
                   "page); reboot the guest first");
    } else {
        return true;
    }
    return false;
}

static bool can_save(Error **errp)
{
    return !migration_is_blocked(errp) && qemu_halite_devices_can_save(errp);
}

static bool save_job_capture(HaliteJob *job, Error **errp)
{
    bool saves = job->args.kind == HALITE_SAVE_KIND_SAVE;
    g_autoptr(Error) why_stopped = NULL;
    Halite *h = qemu_halite_get(errp);
    bool ok = false;
    int ret;

    if (!h || !is_idle(errp) || (saves && !can_save(errp))) {
        return false;
    }
    job->args.uffd = qemu_halite_save_open_uffd(h, job->args.kind,
                                                saves ? &why_stopped : errp);
    if (job->args.uffd < 0 && !saves) {
        return false;
    }
    job->args.reason = why_stopped ? error_get_pretty(why_stopped) : NULL;

    /* A trace only delays a migration, which cuts it short */
    if (saves) {
        error_setg(&job->blocker, "A Halite save is under way; wait for it, "
                   "or use halite-cancel");
        if (migrate_add_blocker_internal(&job->blocker, errp) < 0) {
            return false;
        }
    }
    /* So that the flush in the pause has little to do */
    bdrv_flush_all();

    job->old_state = runstate_get();
    qemu_halite_stop_record_in(&job->old_state);
    job->args.stopped_at_us = g_get_monotonic_time();
    global_state_store();
    ret = vm_stop_force_state(RUN_STATE_FINISH_MIGRATE);
    if (ret < 0) {
        error_setg_errno(errp, -ret, "Cannot flush the guest's disks");
    } else {
        ok = qemu_halite_save_begin(&job->args, &job->lazy, errp);
    }
    if (!ok || job->lazy) {
        save_job_resume(job);
    }
    if (ok && job->lazy) {
        qemu_halite_save_end_pause();
    }
    return ok;
}

static void save_job_capture_bh(void *opaque)
{
    HaliteJob *job = opaque;

    if (save_job_capture(job, &job->error)) {
        current_job = job;
    }
    aio_co_wake(job->co);
}

/* Takes @job, and returns once the instant is captured. */
static void coroutine_fn save_job_run(HaliteJob *job, Error **errp)
{
    g_autoptr(HaliteGuest) prepared = NULL;
    int ready;

    while (!(ready = qemu_halite_lazy_prepare_save(errp)) && !exiting) {
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, HALITE_POLL_US * SCALE_US);
    }
    if (ready > 0 && qemu_halite_ram_can_be_lazy(NULL)) {
        prepared = qemu_halite_guest_new(NULL);
    }
    if (prepared) {
        qemu_halite_prepare_ram(prepared);
    }
    if (ready >= 0 && exiting) {
        /* monitor_cleanup() would sleep through a wake-up from the BH */
        error_setg(errp, "QEMU is exiting");
    } else if (ready >= 0) {
        /* Stopping the guest is not for coroutines */
        job->co = qemu_coroutine_self();
        aio_bh_schedule_oneshot(iohandler_get_aio_context(),
                                save_job_capture_bh, job);
        qemu_coroutine_yield();
        error_propagate(errp, job->error);
    }
    if (prepared) {
        qemu_halite_prepare_undo(prepared);
    }
    qemu_halite_lazy_end_preparing();
    if (current_job != job) {
        save_job_free(job);
    }
}

static bool save_job_open(HaliteJob *job, const char *uri, Error **errp)
{
    struct halite_error err;
    const char *name;

    if (strstart(uri, "fd:", &name)) {
        job->args.fd = monitor_get_fd(monitor_cur(), name, errp);
        return job->args.fd >= 0;
    }
    if (!strstart(uri, "file:", &name)) {
        error_setg(errp, "The URI must be file:PATH or fd:NAME");
        return false;
    }
    job->args.output = halite_output_open(name, &err);
    if (!job->args.output) {
        return qemu_halite_propagate(errp, &err);
    }
    job->args.fd = halite_output_fd(job->args.output);
    return true;
}

static bool take_file(const char *name, int *fd, Error **errp)
{
    struct stat st;

    *fd = monitor_get_fd(monitor_cur(), name, errp);
    if (*fd >= 0 && (fstat(*fd, &st) || !S_ISREG(st.st_mode))) {
        error_setg(errp, "File descriptor '%s' must refer to a regular file",
                   name);
        return false;
    }
    return *fd >= 0;
}

static bool save_job_open_increment(HaliteJob *job, const char *hashes,
                                    const char *parent, Error **errp)
{
    if (!hashes) {
        if (parent) {
            error_setg(errp, "Parameter 'parent' needs 'hashes'");
        }
        return !parent;
    }
    job->args.increment = &job->increment;
    return take_file(hashes, &job->increment.hashes_fd, errp) &&
           (!parent || take_file(parent, &job->increment.parent_fd, errp));
}

void coroutine_fn qmp_halite_save(const char *uri, bool has_trace_ms,
                                  uint32_t trace_ms, const char *hashes,
                                  const char *parent, Error **errp)
{
    g_autoptr(HaliteJob) job =
        save_job_new(HALITE_SAVE_KIND_SAVE, has_trace_ms, trace_ms);
    struct stat st;

    if (!save_job_open(job, uri, errp) ||
        !save_job_open_increment(job, hashes, parent, errp)) {
        return;
    }
    if (!fstat(job->args.fd, &st) && S_ISBLK(st.st_mode)) {
        error_setg(errp, "An image cannot be saved to a block device, "
                   "because it has to end where its file ends; save it to a "
                   "file");
    } else if (qemu_halite_get(errp) && is_idle(errp)) {
        save_job_run(g_steal_pointer(&job), errp);
    }
}

void coroutine_fn qmp_halite_trace(bool has_trace_ms, uint32_t trace_ms,
                                   Error **errp)
{
    if (qemu_halite_get(errp) && is_idle(errp)) {
        save_job_run(
            save_job_new(HALITE_SAVE_KIND_TRACE, has_trace_ms, trace_ms), errp);
    }
}

/* Our own blocker would look like an obstacle, and shows there is none. */
bool qemu_halite_job_can_save(Error **errp)
{
    return (current_job && current_job->blocker) || can_save(errp);
}

bool qemu_halite_job_is_lazy(void)
{
    return current_job && current_job->lazy;
}

void qemu_halite_shutdown(void)
{
    struct halite_save *save = current_job ? qemu_halite_save_current() : NULL;
    int64_t progress_us = g_get_monotonic_time();
    struct halite_pack_stats seen = { };

    exiting = true;
    qemu_halite_lazy_exiting();
    if (!save) {
        return;
    }
    halite_save_hurry(save);
    bql_unlock();
    while (!halite_save_is_over(save)) {
        struct halite_pack_stats now = halite_save_stats(save).pack;

        /* A stalled pipe must not keep QEMU alive; a slow sync may */
        if (memcmp(&now, &seen, sizeof(now))) {
            seen = now;
            progress_us = g_get_monotonic_time();
        } else if (g_get_monotonic_time() - progress_us >
                       HALITE_EXIT_PATIENCE_US &&
                   lseek(current_job->args.fd, 0, SEEK_CUR) < 0) {
            halite_save_cancel(save);
        }
        g_usleep(HALITE_POLL_US);
    }
    bql_lock();
    /* The guest is not to run again */
    qemu_halite_stop_record_in(NULL);
    current_job->lazy = true;
    save_job_end(NULL);
}
