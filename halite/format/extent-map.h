/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Which of an image's bytes a file has, and where. An image has them all. A partial image has runs
 * of block records, which its first record lists.
 */
#ifndef HALITE_FORMAT_EXTENT_MAP_H
#define HALITE_FORMAT_EXTENT_MAP_H

#include "halite/format/block-refs.h"

struct halite_stored_range {
    uint64_t offset; /* In the image. */
    uint64_t bytes;
    uint64_t position; /* In the file, from its preamble. */
};

struct halite_extent_map {
    struct halite_preamble preamble;
    struct halite_stored_range *runs; /* Ascending, with something between each two. */
    size_t run_count;
};

void halite_extent_map_free(struct halite_extent_map *extent_map);
DEFINE_AUTO(halite_extent_map)

/* The payload of a partial image's list. Its runs must exactly fill the file from `start` to `end`.
 */
void halite_extent_map_encode(const struct halite_extent_map *extent_map,
                              struct halite_encoder *out);
bool halite_extent_map_decode(struct halite_decoder *in, uint64_t start, uint64_t end,
                              struct halite_extent_map *extent_map, struct halite_error *err);

/* Whether it has that record of its image, and where. */
bool halite_extent_map_find(const struct halite_extent_map *extent_map,
                            const struct halite_block_info *record, uint64_t *position);

/* Whether it is of that ancestor; and whether it also has every block that is borrowed from it. */
bool halite_extent_map_is(const struct halite_extent_map *extent_map, const struct halite_id *id);
bool halite_extent_map_serves(const struct halite_extent_map *extent_map,
                              const struct halite_block_refs *refs, uint32_t ancestor);

#endif
