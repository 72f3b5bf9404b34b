/*
 * What a clone's NICs must not inherit from its template
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_NICS_H
#define QEMU_MIGRATION_HALITE_NICS_H

typedef struct HaliteNics HaliteNics;

/* Before device state is loaded, and after.  The second frees @nics. */
HaliteNics *qemu_halite_nics_set_aside(void);
void qemu_halite_nics_put_back(HaliteNics *nics);

#endif
