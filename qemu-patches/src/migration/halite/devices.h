/*
 * Device state, as QEMU's own bytes
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_DEVICES_H
#define QEMU_MIGRATION_HALITE_DEVICES_H

#include <halite/guest/machine.h>

bool qemu_halite_devices_can_save(Error **errp);
bool qemu_halite_devices_save(struct halite_machine *machine, Error **errp);
bool coroutine_fn qemu_halite_devices_load(const struct halite_machine *machine,
                                           Error **errp);

#endif
