/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Says where a page is, from the parts of an image's page map that it has been fed. It never
 * reads, so it never waits for storage. For any thread.
 */
#ifndef HALITE_LOOKUP_H
#define HALITE_LOOKUP_H

#include "halite/format/metadata.h"

enum halite_place_kind {
    HALITE_PLACE_ZERO,
    HALITE_PLACE_BLOCK,   /* In a block of this image. */
    HALITE_PLACE_UNKNOWN, /* Part of the map has to be fed first. */
};

struct halite_place {
    enum halite_place_kind kind;
    /* The pages around the one asked for that have the same answer, and their block if any. */
    struct halite_extent extent;
    uint32_t part; /* The directory's entry for the map of that page, if it has one. */
};

/* The arguments are borrowed. */
struct halite_lookup;
struct halite_lookup *halite_lookup_new(const struct halite_preamble *preamble,
                                        const struct halite_directory *directory,
                                        uint32_t page_count, struct halite_error *err);
void halite_lookup_free(struct halite_lookup *lookup);

/* Fails if the part that it was fed is damaged, and then forgets that part. */
bool halite_lookup_find(struct halite_lookup *lookup, uint32_t page, struct halite_place *place,
                        struct halite_error *err);

/* Keeps every part that lies within these bytes of the image. They are checked on first use. */
bool halite_lookup_feed(struct halite_lookup *lookup, uint64_t offset, const uint8_t *bytes,
                        size_t length, struct halite_error *err);

/* The range of the image that holds all the parts that it lacks. Returns its length. */
uint64_t halite_lookup_lacks(struct halite_lookup *lookup, uint64_t *offset);

#endif
