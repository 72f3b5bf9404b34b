/*
 * Keeping KVM's page tables out of a lazy save's pause
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_SHED_H
#define QEMU_MIGRATION_HALITE_SHED_H

#include "guest.h"

/* Have KVM unmap RAM, while the guest and the main loop run on. */
void coroutine_fn qemu_halite_shed_kvm_mappings(const HaliteGuest *guest);

#endif
