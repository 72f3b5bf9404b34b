/*
 * What keeps a save or restore from being lazy
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_OBSTACLES_H
#define QEMU_MIGRATION_HALITE_OBSTACLES_H

/* Whether RAM allows a lazy save or restore now. */
bool qemu_halite_ram_can_be_lazy(Error **errp);

/* Whether, beyond that, we would see every write to RAM during a save. */
bool qemu_halite_writes_can_be_held(Error **errp);

/* Whether the vCPUs, which must be stopped, allow RAM to be set aside. */
bool qemu_halite_vcpus_allow_lazy(Error **errp);

#endif
