/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Random access to an image in a regular file. Opening reads the two ends of the image; the page
 * map is decoded in parts, on first use. A reader may be shared between threads.
 */
#ifndef HALITE_READER_H
#define HALITE_READER_H

#include "halite/format/metadata.h"

struct halite_image_info {
    uint32_t version;
    uint8_t id[HALITE_IMAGE_ID_BYTES];
    uint64_t image_bytes;
    uint64_t block_bytes; /* Of all block records. */
    uint32_t memory_block_pages;
    uint32_t locality_block_bytes;
    uint64_t trace_count; /* Touches in the access trace. */
    const struct halite_block_info *blocks;
    uint32_t block_count;
};

/* The image runs from offset `base` to the end of the file. The fd is borrowed. */
struct halite_reader;
struct halite_reader *halite_reader_open(int fd, uint64_t base, struct halite_error *err);
void halite_reader_free(struct halite_reader *reader);
/* Reads a small index in one request, not part by part. No other thread may be using the reader. */
void halite_reader_preload_index(struct halite_reader *reader);

const struct halite_machine *halite_reader_machine(const struct halite_reader *reader);
const struct halite_image_info *halite_reader_info(const struct halite_reader *reader);

/*
 * Finds the first extent that ends after `page`. It holds the page unless it starts after it, in
 * which case the page is zero. Past the last one, the block is HALITE_NO_BLOCK and the first page
 * HALITE_NO_PAGE.
 */
bool halite_reader_next_extent(struct halite_reader *reader, uint32_t page,
                               struct halite_extent *extent, struct halite_error *err);

/* The block that holds a page, or HALITE_NO_BLOCK if the page is zero. */
bool halite_reader_find(struct halite_reader *reader, uint32_t page, uint32_t *block,
                        struct halite_error *err);

/* Appends the image's access trace. */
bool halite_reader_trace(struct halite_reader *reader, struct halite_trace *trace,
                         struct halite_error *err);

/* Reads a block's record. The caller frees it. */
uint8_t *halite_reader_read_record(struct halite_reader *reader, uint32_t number,
                                   struct halite_error *err);

/* Checks a block's record, however it was read, and decodes it. The result borrows it. */
struct halite_block *halite_reader_decode(const struct halite_reader *reader, uint32_t number,
                                          const uint8_t *record, struct halite_error *err);

#endif
