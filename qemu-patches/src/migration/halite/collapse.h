/*
 * Regaining huge pages
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_COLLAPSE_H
#define QEMU_MIGRATION_HALITE_COLLAPSE_H

#include "guest.h"

/*
 * Regain huge pages in the background, and take @guest.  @spared has a bit
 * for each 2 MiB whose holes are to stay.  If it is NULL, as after a restore
 * of RAM that was preallocated, such RAM becomes so again.
 */
void qemu_halite_collapse_start(HaliteGuest *guest, const uint64_t *spared);

/* Put that off, and any that is started, without waiting, until resumed. */
void qemu_halite_collapse_interrupt(void);
void qemu_halite_collapse_resume(void);

/* Go on with the RAM that there is now, and let go of what was unplugged. */
void qemu_halite_collapse_renew(void);

/* Whether any is left to do. */
bool qemu_halite_collapse_is_active(void);

#endif
