/*
 * Keeping slow work out of a lazy save's pause
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_PREPARE_H
#define QEMU_MIGRATION_HALITE_PREPARE_H

#include "guest.h"

/* Take RAM from KSM and KVM, while the guest and the main loop run on. */
void coroutine_fn qemu_halite_prepare_ram(const HaliteGuest *guest);

/* Offer RAM to KSM, where QEMU's settings ask for that. */
void qemu_halite_prepare_undo(const HaliteGuest *guest);

#endif
