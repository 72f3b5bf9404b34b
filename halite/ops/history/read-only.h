/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A checkpoint only names its CD-ROMs and read-only disks, but its memory has parts of them cached.
 * So their digests are recorded, in the file that docs/inspect.md describes.
 */
#ifndef HALITE_OPS_HISTORY_READ_ONLY_H
#define HALITE_OPS_HISTORY_READ_ONLY_H

#include "halite/ops/history/disk-data.h"
#include "halite/ops/history/history.h"

/* Reads those that have changed since the checkpoint's parent, or that it had not. */
bool read_only_record(const struct history *h, const struct halite_checkpoint *checkpoint,
                      struct halite_error *err);

/* As disk_data_check(), but it passes over one that is missing. */
bool read_only_check(const struct halite_catalogue *catalogue,
                     const struct halite_checkpoint *checkpoint, enum disk_check how,
                     struct halite_error *err);

#endif
