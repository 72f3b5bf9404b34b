/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Random access to an image. Opening reads its two ends; the page map is read in parts, on first
 * use. A reader may be shared between threads.
 */
#ifndef HALITE_READER_H
#define HALITE_READER_H

#include "halite/read/lookup.h"
#include "halite/read/source.h"

struct halite_image_info {
    uint32_t version;
    uint8_t id[HALITE_IMAGE_ID_BYTES];
    bool is_index_only; /* Its blocks must come from another source. */
    uint64_t image_bytes;
    uint64_t block_bytes;    /* Of all block records, */
    uint64_t borrowed_bytes; /* and of those among them that are its ancestors'. */
    uint32_t memory_block_pages;
    uint32_t locality_block_bytes;
    uint64_t trace_count;  /* Touches in the access trace. */
    uint64_t trace_offset; /* Of its record. */
    uint32_t trace_bytes;
    /* Its own, end to end; then those it borrows, end to end after the image, in its source. */
    const struct halite_block_info *blocks;
    uint32_t block_count, own_block_count;
    const struct halite_block_refs *refs;
    const struct halite_id *ancestors;
    uint32_t ancestor_count;
    const struct halite_map_part *parts;
    uint32_t part_count;
};

/* Of all blocks, with copies. */
uint64_t halite_image_stored_pages(const struct halite_image_info *info);

/* It takes a reference to the source. To read borrowed blocks, attach their ancestors. */
struct halite_reader;
struct halite_reader *halite_reader_open(struct halite_source *source, struct halite_error *err);
/* The same for a file, as for halite_source_from_file(), with no patience for failing reads. */
struct halite_reader *halite_reader_open_file(int fd, uint64_t base, struct halite_error *err);
void halite_reader_free(struct halite_reader *reader);
DEFINE_AUTO(halite_reader)

struct halite_source *halite_reader_source(const struct halite_reader *reader);
/* Lets go of the source. From then on it can only decode what others read. */
void halite_reader_close_source(struct halite_reader *reader);

const struct halite_machine *halite_reader_machine(const struct halite_reader *reader);
const struct halite_image_info *halite_reader_info(const struct halite_reader *reader);
/* For those who cannot wait for a read, and so feed it themselves. */
struct halite_lookup *halite_reader_lookup(const struct halite_reader *reader);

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

/* The same from its record, however that was read. */
bool halite_reader_decode_trace(const struct halite_reader *reader, const uint8_t *record,
                                struct halite_trace *trace, struct halite_error *err);

/* Reads a block's record. The caller frees it. */
uint8_t *halite_reader_read_record(struct halite_reader *reader, uint32_t number,
                                   struct halite_error *err);

/* Checks a block's record, however it was read, and decodes it. The result borrows it. */
struct halite_block *halite_reader_decode(const struct halite_reader *reader, uint32_t number,
                                          const uint8_t *record, struct halite_error *err);

#endif
