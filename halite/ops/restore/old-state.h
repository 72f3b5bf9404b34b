/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The state that a restore takes a domain away from: its disks, UEFI variables and TPM state. */
#ifndef HALITE_OPS_RESTORE_OLD_STATE_H
#define HALITE_OPS_RESTORE_OLD_STATE_H

#include "halite/ops/history/history.h"

/*
 * The domain as it is now. For one that libvirt has forgotten, that is an earlier description, or
 * else `fallback`, on the overlays that the catalogue last saw it write to.
 */
xmlDoc *old_state_describe(const struct history *h, xmlDoc *fallback, struct halite_error *err);

/*
 * Whether there are UEFI variables or TPM state that no checkpoint is known to hold: in the files
 * of this machine; in this result of firmware_export().
 */
bool old_state_has_firmware(const struct history *h, xmlDoc *machine);
bool old_state_is_new_firmware(const struct history *h, const char *firmware);

/* Whether the current checkpoint has all that the disks of a domain that is shut off hold,
 * but for the targets in `skipped`, which ends with NULL or is. */
bool old_state_is_unchanged(const struct history *h, const char *const *skipped);

/*
 * These two are for the moment when the guest has stopped, and the intent has the restore's
 * switches. `destination` is the machine that is being restored.
 *
 * The first adds a checkpoint, unless the one that the domain came from has it all, and names that
 * in the intent and in h->kept. It does not commit. The second adds a line for each disk's writes
 * that will go.
 */
bool old_state_keep(struct history *h, xmlDoc *machine, const char *firmware, xmlDoc *destination,
                    struct halite_error *err);
void old_state_list_discarded(const struct history *h, GPtrArray *lines);

#endif
