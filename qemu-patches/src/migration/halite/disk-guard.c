/*
 * Keeping a libvirt domain's memory and disks together
 *
 * virsh saves, restores and starts a domain without the halite command, so
 * this is the only code of ours that hears of it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "migration/misc.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/module.h"
#include "qemu/uuid.h"
#include "system/runstate.h"
#include "system/system.h"
#include "disk-guard.h"
#include "disks.h"
#include "libvirt.h"

#include <halite/host/branch.h>
#include <halite/host/marks.h>

static struct {
    int64_t started_us;
    char uuid[UUID_STR_LEN];
    bool has_run;
    GHashTable *branches;   /* Tops that the definition does not have */
    GPtrArray *saved;       /* Paths that we marked; a snapshot may follow */
} guard;

static GPtrArray *get_disks(void)
{
    GRAPH_RDLOCK_GUARD_MAINLOOP();

    return qemu_halite_disks_get();
}

void qemu_halite_disk_guard_saved(void)
{
    g_autoptr(GPtrArray) disks = NULL;

    if (!qemu_halite_libvirt_is_parent()) {
        return;
    }
    /* libvirt remembers that one, and knows when it is removed */
    if (qemu_halite_libvirt_has_managed_save(guard.started_us)) {
        info_report(HALITE_LOG_MANAGED_SAVE);
        return;
    }
    info_report(HALITE_LOG_OTHER_SAVE);
    disks = get_disks();
    for (unsigned i = 0; i < disks->len; i++) {
        const HaliteDisk *disk = disks->pdata[i];

        /* If this fails, the halite command goes by the log */
        if (halite_mark_set(disk->top, HALITE_MARK_SAVED, "")) {
            g_ptr_array_add(guard.saved, g_strdup(disk->top));
        }
    }
}

void qemu_halite_disk_guard_branch(const char *top)
{
    g_hash_table_add(guard.branches, g_strdup(top));
}

static void guard_first_run(void)
{
    g_autoptr(GPtrArray) disks = get_disks();

    for (unsigned i = 0; i < disks->len; i++) {
        const HaliteDisk *disk = disks->pdata[i];

        halite_mark_remove(disk->top, HALITE_MARK_SAVED);
        /* The guest may never write to it */
        if (halite_is_overlay_name(disk->top)) {
            halite_branch_prefer(disk->top);
        }
        if (g_hash_table_contains(guard.branches, disk->top)) {
            halite_branch_note_beneath(disk->chain, guard.uuid);
        }
    }
}

static void guard_vm_state(void *opaque, bool running, RunState state)
{
    if (!running) {
        return;
    }
    if (!guard.has_run) {
        guard.has_run = true;
        guard_first_run();
    }
    for (unsigned i = 0; i < guard.saved->len; i++) {
        halite_mark_remove(guard.saved->pdata[i], HALITE_MARK_SAVED);
    }
    g_ptr_array_set_size(guard.saved, 0);
}

static const char *const frozen_marks[] = {
    HALITE_MARK_FROZEN, HALITE_MARK_BACKING,
};

/* A commit has made a top of a frozen image, if perhaps without writing. */
static void guard_shutdown(Notifier *notifier, void *data)
{
    g_autoptr(GPtrArray) disks = get_disks();

    /* This is also how a QEMU ends that has refused a restore */
    if (runstate_check(RUN_STATE_INMIGRATE)) {
        return;
    }
    for (unsigned i = 0; i < disks->len; i++) {
        const HaliteDisk *disk = disks->pdata[i];

        for (size_t j = 0; j < ARRAY_SIZE(frozen_marks); j++) {
            halite_mark_remove(disk->top, frozen_marks[j]);
        }
    }
}

/* Once it has been written, there is nothing left to protect. */
static bool is_frozen(const char *path)
{
    for (size_t i = 0; i < ARRAY_SIZE(frozen_marks); i++) {
        bool is_written;
        g_autofree char *owner = halite_mark_get(path, frozen_marks[i],
                                                 &is_written);

        if (owner && !is_written && !access(owner, F_OK)) {
            return true;
        }
    }
    return false;
}

bool qemu_halite_disk_guard_check_frozen(const GPtrArray *disks, Error **errp)
{
    for (unsigned i = 0; i < disks->len; i++) {
        const HaliteDisk *disk = disks->pdata[i];

        if (is_frozen(disk->top)) {
            error_setg(errp, "a checkpoint has frozen %s, and the guest "
                       "would write to it; use 'halite restore', or point "
                       "the domain's disk at the overlay that holds its "
                       "later writes; or, to give up the checkpoint and "
                       "those writes, 'touch' that file",
                       disk->top);
            return false;
        }
    }
    return true;
}

/* Names every disk, since all must go the same way. */
static bool check_branches(const GPtrArray *disks, Error **errp)
{
    g_autoptr(GString) text = g_string_new("");

    for (unsigned i = 0; i < disks->len; i++) {
        const HaliteDisk *disk = disks->pdata[i];
        g_autofree char *later = halite_branch_describe_later(disk->chain,
                                                              guard.uuid);

        if (later) {
            g_string_append_printf(text, "%s; ", later);
        }
    }
    if (text->len) {
        error_setg(errp, "%s" HALITE_BRANCH_REMEDY, text->str);
    }
    return !text->len;
}

static void guard_boot(void)
{
    g_autoptr(GPtrArray) disks = get_disks();
    Error *err = NULL;

    if (!qemu_halite_disk_guard_check_frozen(disks, &err) ||
        !check_branches(disks, &err)) {
        error_reportf_err(err, "halite: ");
        /* Or the images' dirty bitmaps would be left inconsistent */
        migration_block_inactivate();
        exit(EXIT_FAILURE);
    }
}

static void guard_machine_done(Notifier *notifier, void *data)
{
    static Notifier shutdown = { .notify = guard_shutdown };

    if (!qemu_halite_libvirt_is_parent()) {
        return;
    }
    qemu_uuid_unparse(&qemu_uuid, guard.uuid);
    if (!runstate_check(RUN_STATE_INMIGRATE)) {
        guard_boot();
    }
    qemu_register_shutdown_notifier(&shutdown);
    guard.branches = g_hash_table_new(g_str_hash, g_str_equal);
    guard.started_us = g_get_real_time();
    guard.saved = g_ptr_array_new_with_free_func(g_free);
    qemu_add_vm_change_state_handler(guard_vm_state, NULL);
}

static void guard_register(void)
{
    static Notifier machine_done = { .notify = guard_machine_done };

    qemu_add_machine_init_done_notifier(&machine_done);
}

migration_init(guard_register)
