/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The payloads of the records that describe an image: head, trace, page map and directory. */
#ifndef HALITE_METADATA_H
#define HALITE_METADATA_H

#include "halite/format/block-refs.h"
#include "halite/guest/trace.h"

#define HALITE_NO_BLOCK UINT32_MAX
#define HALITE_MAP_PART_PAGES 65536u
#define HALITE_MAX_TRACE_TOUCHES (UINT32_C(1) << 26)

struct halite_head {
    struct halite_machine *machine;
    uint32_t memory_block_pages;
    uint32_t locality_block_bytes;
};

/* Where the map of HALITE_MAP_PART_PAGES pages is. A part with only zero pages has no record. */
struct halite_map_part {
    uint32_t number;
    uint32_t bytes;
    uint64_t offset;
};

/* Consecutive pages that one block holds. */
struct halite_extent {
    uint32_t first_page;
    uint32_t page_count;
    uint32_t block;
};

struct halite_directory {
    struct halite_block_info
        *blocks; /* Its own; then, once they are listed, its block references. */
    uint32_t block_count;
    uint64_t trace_offset;
    uint32_t trace_bytes;
    uint32_t trace_count;
    struct halite_map_part *parts; /* Ascending. */
    uint32_t part_count;
    struct halite_block_refs refs;
};

void halite_head_encode(const struct halite_machine *machine, uint32_t memory_block_pages,
                        uint32_t locality_block_bytes, struct halite_encoder *out);
/* The caller frees head->machine, even on failure. */
bool halite_head_decode(struct halite_decoder *in, const struct halite_preamble *preamble,
                        struct halite_head *head, struct halite_error *err);

void halite_trace_encode(const struct halite_touch *touches, size_t count,
                         struct halite_encoder *out);
bool halite_trace_decode(struct halite_decoder *in, const struct halite_machine *machine,
                         struct halite_trace *trace, struct halite_error *err);

/* `map` has, for each of the part's pages, its block plus 1, or 0. False if all are 0. */
bool halite_map_encode(const uint32_t *map, uint32_t page_count, struct halite_encoder *out);
/* The caller frees the result, which has at least one extent. */
struct halite_extent *halite_map_decode(struct halite_decoder *in, uint32_t part_number,
                                        uint32_t page_count, uint32_t block_count,
                                        uint32_t *extent_count, struct halite_error *err);

/* Up to its block references, which follow in an incremental image. */
void halite_directory_encode(const struct halite_directory *directory, struct halite_encoder *out);
/* Its records must exactly fill the image from `start` to `end`. Clear it even on failure. */
bool halite_directory_decode(struct halite_decoder *in, const struct halite_preamble *preamble,
                             uint64_t start, uint64_t end, struct halite_directory *directory,
                             struct halite_error *err);
/* Gives each block reference a place among the blocks, as if their records lay end to end from
 * `offset`. */
bool halite_directory_list_block_refs(struct halite_directory *directory, uint64_t offset,
                                      struct halite_error *err);
void halite_directory_clear(struct halite_directory *directory);

#endif
