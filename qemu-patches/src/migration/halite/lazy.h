/*
 * A restore that goes on while the guest runs
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_LAZY_H
#define QEMU_MIGRATION_HALITE_LAZY_H

#include "guest.h"
#include "object.h"

#include <halite/write/packed-memory.h>

/*
 * With @shares, the guest is a clone that maps a template if it can.  On
 * failure, *try_eager says whether an eager load could still work.
 */
bool coroutine_fn qemu_halite_lazy_load(Halite *h, int fd, bool shares,
                                        bool *try_eager, Error **errp);
bool qemu_halite_lazy_is_active(void);
/* Whether it is past the point where it could fail and leave RAM with holes. */
bool qemu_halite_lazy_has_begun(void);
bool qemu_halite_lazy_fills_shared_ram(void);
/* Whether it has completed with memory packed, and whether it works on that. */
bool qemu_halite_lazy_is_packed(void);
bool qemu_halite_lazy_is_unpacking(void);

/*
 * Hurry any lazy restore.  Returns 1 once RAM is whole, 0 until then, and
 * -1 if part of it is lost or the host has no room for it.
 */
int qemu_halite_lazy_finish(Error **errp);

/* The same, but wait for it, with the BQL held.  For the last resort only. */
bool qemu_halite_lazy_wait(Error **errp);

/*
 * As qemu_halite_lazy_finish(), but memory that a save can copy stays packed.
 * Call qemu_halite_lazy_end_preparing() afterwards, whatever came of it.
 */
int qemu_halite_lazy_prepare_save(Error **errp);
void qemu_halite_lazy_end_preparing(void);

/*
 * Hand @guest's RAM to a save, which must resume the restore.  If this returns
 * NULL, the save has to wait for the restore to finish.
 */
const struct halite_suspended_restore *qemu_halite_lazy_suspend(
    const HaliteGuest *guest);

/* From now on, a guest that waits for its memory cannot keep QEMU alive. */
void qemu_halite_lazy_exiting(void);

#endif
