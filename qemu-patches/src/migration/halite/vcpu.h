/*
 * The little that Halite knows of the target's CPU
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_VCPU_H
#define QEMU_MIGRATION_HALITE_VCPU_H

#include <halite/guest/machine.h>

struct halite_cpu qemu_halite_vcpu_get_paging(CPUState *cs);
/* Why KVM holds guest pages for this vCPU, or NULL.  Synchronise first. */
const char *qemu_halite_vcpu_why_pinned(CPUState *cs);
/* Whether at least half of them are not halted. */
bool qemu_halite_vcpus_are_busy(void);
/* Make the guest touch its code again, as it will after a restore. */
void qemu_halite_vcpu_forget_code(void);

#endif
