/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Memory that a restore has left packed goes into the new image block by block, still compressed.
 * This decides which blocks do. The others are unpacked, and their pages stored like any.
 */
#ifndef HALITE_BLOCK_REUSE_H
#define HALITE_BLOCK_REUSE_H

#include "halite/format/metadata.h"
#include "halite/guest/installer.h"
#include "halite/guest/page-set.h"
#include "halite/write/layout.h"

/* Blocks of an earlier image with the same page numbers. Its functions are for any thread. */
struct halite_packed_memory {
    const struct halite_block_info *blocks;
    uint32_t block_count;
    const uint64_t *is_packed; /* A bit for each block. None of these hides a page. */
    const uint64_t *pages;     /* A bit for each of their pages. These are not "populated". */

    uint32_t (*block_of)(void *opaque, uint32_t page);
    /* The caller frees the result. */
    struct halite_block *(*decode)(void *opaque, uint32_t block, struct halite_error *err);
    /* From then on its pages can be read as those that are populated can. */
    bool (*unpack)(void *opaque, uint32_t block, struct halite_error *err);
    void *opaque;
};

/* Goes through a block's pages, and then its copies. */
static inline uint32_t halite_block_member(const struct halite_block *block, uint32_t index)
{
    return index < block->page_count ? block->pages[index]
                                     : block->copies[index - block->page_count].page;
}

/* Decompresses every block, on all processors, for the installer alone. */
bool halite_packed_memory_scan(const struct halite_packed_memory *packed,
                               const struct halite_installer *installer, struct halite_error *err);

/*
 * Everything is borrowed. `pages`, which is sealed, includes the packed ones. When a block is
 * unpacked, the bits of its pages are set in `pending`, by rank.
 */
struct halite_block_reuse;
struct halite_block_reuse *halite_block_reuse_new(const struct halite_packed_memory *packed,
                                                  const struct halite_page_set *pages,
const struct halite_layout *layout, uint64_t *pending, struct halite_error *err);
void halite_block_reuse_free(struct halite_block_reuse *reuse);

/* Whether the page is in a block that is to be copied; and has that block unpacked instead. */
bool halite_block_reuse_has(const struct halite_block_reuse *reuse, uint32_t page);
bool halite_block_reuse_take_out(struct halite_block_reuse *reuse, uint32_t page,
                                 struct halite_error *err);

/* Among the sources of halite_compare(). */
#define HALITE_ZERO_PAGE UINT32_MAX

/*
 * Makes the choice final, if there is any to make. `sources` is NULL, or as from halite_compare().
 * A block that is all borrowed is left out. One that is partly so is copied whole, and its sources
 * are cleared: what is unpacked stays in the guest, for which the host may have no room.
 */
bool halite_block_reuse_choose(struct halite_block_reuse *reuse, uint32_t *sources,
                               struct halite_error *err);

/* Gives the next block to copy, in their old order, or NULL at the end. The caller frees it. */
bool halite_block_reuse_next(struct halite_block_reuse *reuse, struct halite_block **block,
                             struct halite_error *err);

#endif
