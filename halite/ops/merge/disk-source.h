/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * How the definition named a disk before it had overlays: as a pool's volume, or with a startup
 * policy. A layer beneath the top can be named only by its path, so its claim keeps the rest.
 */
#ifndef HALITE_OPS_MERGE_DISK_SOURCE_H
#define HALITE_OPS_MERGE_DISK_SOURCE_H

#include "halite/ops/history/history.h"

/* Takes it from the definition of a checkpoint that is about to go. Does not commit. */
void disk_source_remember(struct history *h, const struct halite_checkpoint *checkpoint);

/* Gives it back to each disk of the definition that is on its first file again. */
bool disk_source_put_back(struct history *h, struct halite_error *err);

#endif
