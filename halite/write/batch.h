/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A batch: a few megabytes of pages of one origin, which one thread turns into block records. */
#ifndef HALITE_BATCH_H
#define HALITE_BATCH_H

#include "halite/base/bytes.h"
#include "halite/format/metadata.h"
#include "halite/guest/memory.h"
#include "halite/write/layout.h"

struct halite_chains {
    const struct halite_page_set *pages;
    const uint32_t *next; /* As for halite_writer_set_copies(), or NULL. */
};

struct halite_batch {
    struct halite_origin origin;
    struct halite_chains copies;
    uint32_t page_count;
    uint32_t pages[HALITE_MAX_BLOCK_PAGES]; /* So no block cut from a batch can be too large. */

    /* The results. */
    struct halite_encoder records; /* Not yet sealed. */
    struct halite_block_info *blocks;
    size_t block_count, block_capacity;
    uint32_t *members; /* Each block's pages and copies, block after block. */
    size_t member_count, member_capacity;
    uint32_t copy_count;
};

void halite_batch_free(struct halite_batch *batch);

/* Adds a block to the results. */
bool halite_batch_add_block(struct halite_batch *batch, const struct halite_block *block,
                            struct halite_error *err);

/* One thread's buffers and codec state. */
struct halite_cutter;
struct halite_cutter *halite_cutter_new(const struct halite_memory *memory,
                                        const struct halite_layout *layout,
                                        struct halite_error *err);
void halite_cutter_free(struct halite_cutter *cutter);
DEFINE_AUTO(halite_cutter)

/* Reads the batch's pages, drops those that are zero, and fills in the results. */
bool halite_cutter_run(struct halite_cutter *cutter, struct halite_batch *batch,
                       struct halite_error *err);

#endif
