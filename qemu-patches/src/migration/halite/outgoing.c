/*
 * "migrate" of a stopped guest to a file or pipe, as a Halite save
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "io/channel-file.h"
#include "migration/misc.h"
#include "qapi/error.h"
#include "qemu/main-loop.h"
#include "system/runstate.h"
#include "../migration.h"
#include "../migration-stats.h"
#include "../options.h"
#include "../qemu-file.h"
#include "clone.h"
#include "devices.h"
#include "disk-guard.h"
#include "hooks.h"
#include "lazy.h"
#include "save.h"

#define HALITE_POLL_MS 2

/*
 * Where the latest migration writes, if it is a Halite save; else -1.  Set
 * under the BQL, before the migration's thread starts.
 */
static int outgoing_fd = -1;

/* These ask for things that only a stock stream can do. */
static bool wants_stock_stream(void)
{
    return migrate_pause_before_switchover() || migrate_postcopy() ||
           migrate_return_path() || migrate_colo() ||
           migrate_background_snapshot() || migrate_ignore_shared() ||
           migrate_mode() != MIG_MODE_NORMAL;
}

void qemu_halite_outgoing_connect(MigrationState *s)
{
    Object *ioc = OBJECT(qemu_file_get_ioc(s->to_dst_file));
    QIOChannelFile *file =
        (QIOChannelFile *)object_dynamic_cast(ioc, TYPE_QIO_CHANNEL_FILE);
    struct stat st;

    outgoing_fd = -1;
    if (qemu_halite_get(NULL) && !runstate_is_running() && file &&
        !fstat(file->fd, &st) &&
        (S_ISREG(st.st_mode) || S_ISFIFO(st.st_mode)) &&
        !wants_stock_stream() && qemu_halite_devices_can_save(NULL)) {
        outgoing_fd = file->fd;
    }
    /* "cont" can still get in before the migration's thread stops the guest */
    qemu_halite_stop_record_in(outgoing_fd >= 0 ? &s->vm_old_state : NULL);
}

/* Takes @err.  A migration that is being cancelled stays so. */
static void outgoing_fail(MigrationState *s, MigrationStatus from, Error *err)
{
    if (qatomic_read(&s->state) == from) {
        migrate_set_error(s, err);
        migrate_set_state(&s->state, from, MIGRATION_STATUS_FAILED);
    }
    error_free(err);
}

static int prepare_ram(Error **errp)
{
    BQL_LOCK_GUARD();

    /* It can only be a trace: a save blocks migration */
    if (qemu_halite_save_current()) {
        halite_save_hurry(qemu_halite_save_current());
        return 0;
    }
    return outgoing_fd >= 0 ? qemu_halite_lazy_prepare_save(errp)
                            : qemu_halite_lazy_finish(errp);
}

static void outgoing_end_preparing(void)
{
    BQL_LOCK_GUARD();
    qemu_halite_lazy_end_preparing();
}

bool qemu_halite_outgoing_wait(MigrationState *s)
{
    Error *err = NULL;
    int ready;

    while (!(ready = prepare_ram(&err)) &&
           qatomic_read(&s->state) == MIGRATION_STATUS_SETUP) {
        g_usleep(HALITE_POLL_MS * 1000);
    }
    if (ready < 0) {
        outgoing_fail(s, MIGRATION_STATUS_SETUP, err);
    }
    if (ready <= 0) {
        outgoing_end_preparing();
    }
    return ready > 0;
}

static void outgoing_done(void *opaque)
{
    qemu_sem_post(opaque);
}

static bool outgoing_goes_on(void *opaque, uint64_t done, uint64_t total)
{
    MigrationState *s = opaque;

    return qatomic_read(&s->state) == MIGRATION_STATUS_ACTIVE;
}

static struct halite_save *outgoing_begin(MigrationState *s, int *uffd,
                                          const struct halite_parent *tmpl,
                                          QemuSemaphore *done, Error **errp)
{
    HaliteSaveArgs args = {
        .kind = HALITE_SAVE_KIND_MIGRATE,
        .fd = outgoing_fd,
        .tmpl = tmpl,
        .stopped_at_us = g_get_monotonic_time(),
        .done = outgoing_done,
        .opaque = done,
    };
    Halite *h;
    bool lazy;
    int ret;

    BQL_LOCK_GUARD();
    ret = migration_stop_vm(s, RUN_STATE_FINISH_MIGRATE);
    if (ret < 0) {
        error_setg_errno(errp, -ret, "Cannot flush the guest's disks");
        return NULL;
    }
    if (!migration_block_inactivate()) {
        error_setg(errp, "Cannot write out and unlock the guest's disks; "
                   "check their storage");
        return NULL;
    }
    /* The guest will not run, but its devices can still write to RAM */
    h = qemu_halite_get(NULL);
    args.uffd = *uffd = h ? qemu_halite_save_open_uffd(h, args.kind, NULL) : -1;
    if (!qemu_halite_save_begin(&args, &lazy, errp)) {
        return NULL;
    }
    return qemu_halite_save_current();
}

static bool outgoing_end(struct halite_save *save, Error **errp)
{
    stat64_set(&mig_stats.qemu_file_transferred,
               halite_save_stats(save).pack.image_bytes);

    BQL_LOCK_GUARD();
    if (!qemu_halite_save_end(errp)) {
        return false;
    }
    /* Before the save counts as complete, when libvirt ends this process */
    if (migrate_get_current()->state == MIGRATION_STATUS_ACTIVE) {
        qemu_halite_disk_guard_saved();
    }
    return true;
}

bool qemu_halite_outgoing_save(MigrationState *s)
{
    struct halite_verify_observer observer = {
        .progress = outgoing_goes_on,
        .opaque = s,
    };
    struct halite_parent tmpl = { };
    struct halite_save *save;
    QemuSemaphore done;
    bool is_clone;
    Error *err = NULL;
    int uffd = -1;

    if (outgoing_fd < 0) {
        return false;
    }
    migrate_set_state(&s->state, MIGRATION_STATUS_SETUP,
                      MIGRATION_STATUS_ACTIVE);
    qemu_sem_init(&done, 0);
    is_clone = qemu_halite_clone_get_parent(&observer, &tmpl);
    save = outgoing_begin(s, &uffd, is_clone ? &tmpl : NULL, &done, &err);
    while (save && qemu_sem_timedwait(&done, 10 * HALITE_POLL_MS) < 0) {
        if (qatomic_read(&s->state) != MIGRATION_STATUS_ACTIVE) {
            halite_save_cancel(save);
        }
    }
    if (!save || !outgoing_end(save, &err)) {
        outgoing_fail(s, MIGRATION_STATUS_ACTIVE, err);
    } else if (qatomic_read(&s->state) == MIGRATION_STATUS_ACTIVE) {
        migration_completion_end(s);
    }
    outgoing_end_preparing();
    if (uffd >= 0) {
        close(uffd);
    }
    halite_parent_clear(&tmpl);
    qemu_sem_destroy(&done);
    return true;
}

void qemu_halite_populate_ram_info(MigrationStats *ram)
{
    if (outgoing_fd >= 0 && migration_is_running() &&
        qemu_halite_save_current()) {
        g_autoptr(HaliteSaveInfo) info = g_new(HaliteSaveInfo, 1);

        qemu_halite_save_get_info(info);
        ram->transferred = info->image_bytes;
        ram->remaining = info->remaining_bytes;
    }
}
