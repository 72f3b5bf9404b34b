/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A checkpoint only names its CD-ROMs and read-only disks, but its memory has parts of them cached.
 * So their digests are recorded, in the file that docs/internals/disk-checks.md describes.
 */
#ifndef HALITE_CATALOGUE_READ_ONLY_H
#define HALITE_CATALOGUE_READ_ONLY_H

#include "halite/catalogue/catalogue.h"
#include "halite/disk/check.h"

/* Reads those that have changed since the checkpoint's parent, or that it had not. */
bool read_only_record(const struct halite_catalogue *catalogue,
                      const struct halite_checkpoint *checkpoint, GPtrArray *disks,
                      struct halite_error *err);

/* As disk_data_check(), but it passes over one that is missing. */
bool read_only_check(const struct halite_catalogue *catalogue,
                     const struct halite_checkpoint *checkpoint, enum disk_check how,
                     struct halite_error *err);

#endif
