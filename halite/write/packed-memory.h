/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The part of RAM that a restore has left packed, while a save stands in for that restore. */
#ifndef HALITE_PACKED_MEMORY_H
#define HALITE_PACKED_MEMORY_H

#include <pthread.h>

#include "halite/guest/installer.h"
#include "halite/read/reader.h"

/*
 * A restore that neither answers faults nor writes to RAM until it is resumed. Each page is missing
 * and in a block that has a record here, or present, or else zero. RAM stays registered with
 * `uffd`.
 */
struct halite_suspended_restore {
    const struct halite_reader *reader; /* It has all of the page map. */
    const uint8_t *const *records;      /* By block; NULL unless it is packed. None hides a page. */
    int uffd;

    uint64_t *unpacked; /* For the save to set: a bit for each block that it has put in RAM. */
    void (*resume)(void *opaque); /* Nothing here may be used afterwards. */
    void *opaque;
};

/* The pages around this one that are in the same block of the image, or in none. */
struct halite_extent halite_suspended_restore_find(const struct halite_suspended_restore *restore,
                                                   uint32_t page);

struct halite_packed_memory {
    const struct halite_suspended_restore *restore;
    const struct halite_image_info *info;
    uint64_t *pages; /* Once surveyed, a bit for each packed page. These are not "populated". */

    pthread_mutex_t lock; /* Guards these and restore->unpacked; held across the installer. */
    struct halite_installer installer;
    struct halite_unpacker *unpacker;
    uint8_t *buffer;
};

/* The restore is borrowed. The installer gets each block that is unpacked, once; it cannot fail. */
struct halite_packed_memory *
halite_packed_memory_new(const struct halite_suspended_restore *restore,
                         struct halite_installer installer, struct halite_error *err);
void halite_packed_memory_free(struct halite_packed_memory *packed);

/* Goes through the whole page map, so call it once, off the pause. */
void halite_packed_memory_survey(struct halite_packed_memory *packed);

/* The rest are for any thread. */

/* The caller frees the result. */
struct halite_block *halite_packed_memory_decode(const struct halite_packed_memory *packed,
                                                 uint32_t number, struct halite_error *err);

/* Unpacks the block, if it is packed. On failure the installer has had none of it. */
bool halite_packed_memory_unpack(struct halite_packed_memory *packed, uint32_t number,
                                 struct halite_error *err);

/* Decompresses every block, on all processors, for this installer alone. */
bool halite_packed_memory_scan(const struct halite_packed_memory *packed,
                               const struct halite_installer *installer, struct halite_error *err);

#endif
