/*
 * What the rest of QEMU calls in Halite
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_HOOKS_H
#define QEMU_MIGRATION_HALITE_HOOKS_H

#include "qapi/qapi-types-migration.h"
#include "qapi/qapi-types-run-state.h"
#include "qemu/coroutine-core.h"

#ifdef CONFIG_HALITE

/* Decide whether the migration that is about to start is a Halite save. */
void qemu_halite_outgoing_connect(MigrationState *s);

/*
 * Wait, in the migration thread, until guest RAM is ordinary memory.  If this
 * returns false, the migration has been cancelled or has failed.
 */
bool qemu_halite_outgoing_wait(MigrationState *s);

/*
 * Run the whole migration, in its thread, if it is a Halite save.  Returns
 * whether it was; the state of @s gives the outcome.
 */
bool qemu_halite_outgoing_save(MigrationState *s);

/* Correct the progress that query-migrate reports during a Halite save. */
void qemu_halite_populate_ram_info(MigrationStats *ram);

/* Peek at @f, consuming nothing. */
bool coroutine_fn qemu_halite_incoming_is_image(QEMUFile *f);

/* The counterpart of qemu_loadvm_state() for a Halite image. */
int coroutine_fn qemu_halite_incoming_load(QEMUFile *f, Error **errp);

/* Note a request to stop the guest, which is not running. */
void qemu_halite_vm_stop(RunState state);

/* Finish any save, because QEMU is about to exit. */
void qemu_halite_shutdown(void);

#else

static inline void qemu_halite_outgoing_connect(MigrationState *s)
{
}

static inline bool qemu_halite_outgoing_wait(MigrationState *s)
{
    return true;
}

static inline bool qemu_halite_outgoing_save(MigrationState *s)
{
    return false;
}

static inline void qemu_halite_populate_ram_info(MigrationStats *ram)
{
}

static inline bool qemu_halite_incoming_is_image(QEMUFile *f)
{
    return false;
}

static inline int qemu_halite_incoming_load(QEMUFile *f, Error **errp)
{
    g_assert_not_reached();
}

static inline void qemu_halite_vm_stop(RunState state)
{
}

static inline void qemu_halite_shutdown(void)
{
}

#endif

#endif
