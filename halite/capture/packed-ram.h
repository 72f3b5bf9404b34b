/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The part of RAM that a restore has left packed, while a save stands in for that restore. */
#ifndef HALITE_PACKED_RAM_H
#define HALITE_PACKED_RAM_H

#include "halite/read/reader.h"
#include "halite/write/block-reuse.h"

/*
 * A restore that neither answers faults nor writes to RAM until it is resumed. Each page is missing
 * and in a block that has a record here, or present, or else zero. RAM stays registered with
 * `uffd`.
 */
struct halite_suspended_restore {
    const struct halite_reader *reader; /* It has all of the page map. */
    const uint8_t *const *records;      /* By block; NULL unless it is packed. */
    int uffd;

    uint64_t *unpacked; /* For the save to set: a bit for each block that it has put in RAM. */
    void (*resume)(void *opaque); /* Nothing here may be used afterwards. */
    void *opaque;
};

/* The restore is borrowed. The installer gets each block that is unpacked, once; it cannot fail. */
struct halite_packed_ram;
struct halite_packed_ram *halite_packed_ram_new(const struct halite_suspended_restore *restore,
                                                struct halite_installer installer,
                                                struct halite_error *err);
void halite_packed_ram_free(struct halite_packed_ram *ram);

/* Goes through the whole page map, so call it once, off the pause. */
const struct halite_packed_memory *halite_packed_ram_survey(struct halite_packed_ram *ram);

/* The rest are for any thread. */

/* The pages around this one that are in the same block of the image, or in none. */
struct halite_extent halite_packed_ram_find(const struct halite_packed_ram *ram, uint32_t page);

/* Unpacks the page's block, if that is packed. On failure the installer has had none of it. */
bool halite_packed_ram_unpack(struct halite_packed_ram *ram, uint32_t page,
                              struct halite_error *err);

#endif
