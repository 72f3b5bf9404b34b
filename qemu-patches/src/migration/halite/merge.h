/*
 * Keeping KSM out of a lazy save's pause
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_MERGE_H
#define QEMU_MIGRATION_HALITE_MERGE_H

#include "guest.h"

/* Take RAM away from KSM, while the guest and the main loop run on. */
void coroutine_fn qemu_halite_merge_suspend(const HaliteGuest *guest);

/* Offer RAM to KSM, where QEMU's settings ask for that. */
void qemu_halite_merge_resume(const HaliteGuest *guest);

#endif
