/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Tells whether a frozen disk still holds what its guest left there. Its digest decides; the stamps
 * of its layers only save reading all of it. `layers` is a whole chain of struct halite_layer, top
 * first.
 */
#ifndef HALITE_OPS_HISTORY_DISK_DATA_H
#define HALITE_OPS_HISTORY_DISK_DATA_H

#include "halite/catalogue/entries.h"
#include "halite/disk/scrub.h"
#include "halite/virt/xml.h"

/* progress_step(), as the progress of a struct halite_verify_observer. */
bool show_verifying(void *opaque, uint64_t done_bytes, uint64_t total_bytes);

/* If the image is in a catalogue, makes suspects of those that share it; or says that it cannot. */
void note_damaged_image(const char *path);

/* The digest that was last found for the chain from layer `first` down, if it has not changed. */
char *disk_data_recall(const GPtrArray *layers, unsigned first);

/* What a catalogue remembers of a disk. For a checkpoint file there are only the layers' notes. */
struct disk_memo {
    struct halite_scrub scrub;
    bool is_suspect; /* It has to be read whole. */
};

/*
 * Reads the layers above the first whose digest is known, and the next shares of the rest. That
 * digest is from `backing_digest`, which is that of the second layer and may be NULL, or from an
 * earlier call. Fails only if interrupted. A disk that cannot be read gets a warning, and a NULL
 * digest. So does damage beneath, but then the digest is of what the disk holds now.
 */
bool disk_data_digest(const GPtrArray *layers, const char *backing_digest, char **digest,
                      struct halite_error *err);
/* The same. `memo` comes as that of the second layer, and is left suspect if damage was found. */
bool disk_data_digest_with(const GPtrArray *layers, const char *backing_digest,
                           struct disk_memo *memo, char **digest, struct halite_error *err);

/* Whether nothing short of reading it speaks against the chain's having this digest. */
bool disk_data_seems_intact(const GPtrArray *layers, const char *digest);

enum disk_check {
    CHECK_PRESENT, /* Only that the top layer is there. */
    /* These read all data unless it seems intact, and otherwise: */
    CHECK_QUICK, /* as much as a guest can be kept waiting for; */
    CHECK_TURN,  /* as much as a checkpoint does. */
    CHECK_ALL,
};

/* Whether CHECK_QUICK reads all of it. */
bool disk_data_is_small(const GPtrArray *layers);

/*
 * With a NULL digest, the stamps decide. Fails with HALITE_UNSUPPORTED if it cannot tell, and with
 * HALITE_CORRUPT if the disk has changed.
 */
bool disk_data_check(const GPtrArray *layers, const char *digest, enum disk_check how,
                     struct halite_error *err);
/* The same. `memo` is left suspect if the disk was read, and that failed or gave other data. */
bool disk_data_check_with(const GPtrArray *layers, const char *digest, enum disk_check how,
                          struct disk_memo *memo, struct halite_error *err);

/* Checks each disk, and says that it cannot tell only if none is known to have changed. */
typedef bool disk_check_fn(void *opaque, const struct halite_disk *disk, struct halite_error *err);
bool disk_data_check_each(const struct halite_checkpoint *checkpoint, disk_check_fn *check,
                          void *opaque, struct halite_error *err);
/* That with disk_data_check(). For a checkpoint in the catalogue, use integrity_check(). */
bool disk_data_check_all(const struct halite_checkpoint *checkpoint, enum disk_check how,
                         struct halite_error *err);

#endif
