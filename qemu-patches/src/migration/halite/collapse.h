/*
 * Regaining huge pages
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_COLLAPSE_H
#define QEMU_MIGRATION_HALITE_COLLAPSE_H

#include "guest.h"

/* Regain huge pages in the background.  Takes both arguments. */
void qemu_halite_collapse_start(HaliteGuest *guest, uint64_t *spared);
void qemu_halite_collapse_stop(void);
bool qemu_halite_collapse_is_active(void);

#endif
