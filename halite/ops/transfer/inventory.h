/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What list, inspect and verify say of pushed checkpoints. */
#ifndef HALITE_OPS_TRANSFER_INVENTORY_H
#define HALITE_OPS_TRANSFER_INVENTORY_H

#include "halite/ops/transfer/location.h"

/* Fills in the record's memory, and its disks, which have no layers. */
void inventory_describe(struct halite_manifest *manifest);

/* The name of its parent, if the location has that; for g_free(). */
char *inventory_find_parent(struct location *location, const struct halite_manifest *manifest);

/* Appends what halite-list(1) says of each hold. If they cannot be listed, that gets a note. */
void inventory_describe_holds(struct location *location, json_object *list);

/* Fetches a part, and all that belongs to it, only to hold them against their hashes. */
bool inventory_verify_part(struct location *location, const struct halite_part *part,
                           struct halite_error *err);

/* Fails if the location's index is damaged. Checkpoints that it lists and the location lacks get a
 * note. */
bool inventory_verify_index(struct location *location, struct halite_error *err);

#endif
