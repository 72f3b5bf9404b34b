/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Tells whether a frozen disk still holds what its guest left there. Its digest decides; the stamps
 * of its layers only save reading it. `layers` is a whole chain of struct halite_layer, top first.
 */
#ifndef HALITE_DOMAIN_DISK_DATA_H
#define HALITE_DOMAIN_DISK_DATA_H

#include "halite/cli/domain/xml.h"
#include "halite/store/disk/view.h"

/* Draws the progress bar, and fails if the command has been told to stop. */
halite_step_fn show_step;

/* Adds the chain that a <disk> or <backingStore> lists beneath itself, without stamps. */
void disk_data_add_backing(struct halite_disk *disk, xmlNode *element);

/* The digest that was last found for the chain from layer `first` down, if it has not changed. */
char *disk_data_recall(const GPtrArray *layers, unsigned first);

/*
 * Reads only the layers above the first whose digest is known: from `backing_digest`, which is that
 * of the second and may be NULL, or from an earlier call. Fails only if interrupted. A disk that
 * cannot be read gets a warning, and a NULL digest.
 */
bool disk_data_digest(const GPtrArray *layers, const char *backing_digest, char **digest,
                      struct halite_error *err);

enum disk_check {
    CHECK_PRESENT, /* Only that the top layer is there. */
    CHECK_QUICK,   /* Reads the data if a stamp has changed. */
    CHECK_ALL,     /* Reads the data. */
};

/*
 * With a NULL digest, the stamps decide. Fails with HALITE_UNSUPPORTED if it cannot tell, and with
 * HALITE_CORRUPT if the disk has changed.
 */
bool disk_data_check(const GPtrArray *layers, const char *digest, enum disk_check how,
                     struct halite_error *err);
/* The same for all the disks. It says that it cannot tell only if none is known to have changed. */
bool disk_data_check_all(const struct halite_checkpoint *checkpoint, enum disk_check how,
                         struct halite_error *err);

#endif
