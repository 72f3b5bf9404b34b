/*
 * Pausing the guest at a snapshot of its disks
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_SNAPSHOT_H
#define QEMU_MIGRATION_HALITE_SNAPSHOT_H

/* Whether the guest is still in such a pause, and for how long it has been. */
bool qemu_halite_snapshot_get_pause(uint64_t *pause_us);

#endif
