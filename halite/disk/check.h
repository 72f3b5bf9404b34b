/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Tells whether a frozen disk still holds what its guest left there. Its digest decides; the stamps
 * of its layers only save reading all of it. Each disk must have its whole chain.
 */
#ifndef HALITE_DISK_CHECK_H
#define HALITE_DISK_CHECK_H

#include "halite/disk/scrub.h"

/* The digest that was last found for the chain from layer `first` down, if it has not changed. */
char *disk_data_cached_digest(const GPtrArray *layers, unsigned first);

/* What a catalogue keeps between checks. A checkpoint file has only its layers' attributes. */
struct disk_check_state {
    struct halite_scrub scrub;
    bool is_suspect; /* It may be damaged, and has to be read whole. */
};

/*
 * Gives the disk a digest. Reads the layers above the first whose digest is cached, and scrubs the
 * next parts of the rest. Fails only if interrupted. A disk that cannot be read gets a warning and
 * no digest. Damage beneath gets a warning too, and the digest is then of what the disk holds now.
 */
bool disk_data_digest(struct halite_disk *disk, struct halite_error *err);
/*
 * The same, given the digest, which may be NULL, and the state of the chain beneath the top layer.
 * The state is left suspect if damage was found.
 */
bool disk_data_digest_with(struct halite_disk *disk, const char *backing_digest,
                           struct disk_check_state *state, struct halite_error *err);

/* Whether nothing short of reading it speaks against its digest. */
bool disk_data_seems_intact(const struct halite_disk *disk);

enum disk_check {
    CHECK_PRESENT, /* Only that the top layer is there. */
    /* These read all data unless it seems intact, and otherwise: */
    CHECK_QUICK, /* as much as a guest can be kept waiting for; */
    CHECK_SCRUB, /* as much as a checkpoint does. */
    CHECK_ALL,
};

/* Whether CHECK_QUICK reads all of it. */
bool disk_data_is_small(const struct halite_disk *disk);

/*
 * Without a digest, the stamps decide. Fails with HALITE_UNSUPPORTED if it cannot tell, and with
 * HALITE_CORRUPT if the disk has changed.
 */
bool disk_data_check(const struct halite_disk *disk, enum disk_check how, struct halite_error *err);
/* The same. `state` is left suspect if the disk was read, and that failed or gave other data. */
bool disk_data_check_with(const struct halite_disk *disk, enum disk_check how,
                          struct disk_check_state *state, struct halite_error *err);

#endif
