/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Memory that a restore has left packed goes into the new image block by block, still compressed.
 * This decides which blocks do. The others are unpacked, and their pages stored like any.
 */
#ifndef HALITE_BLOCK_REUSE_H
#define HALITE_BLOCK_REUSE_H

#include "halite/guest/page-set.h"
#include "halite/write/layout.h"
#include "halite/write/packed-memory.h"

/*
 * Everything is borrowed. `pages`, which is sealed, includes the packed ones. When a block is
 * unpacked, the bits of its pages are set in `pending`, by rank. Release it with free().
 */
struct halite_block_reuse;
struct halite_block_reuse *halite_block_reuse_new(struct halite_packed_memory *packed,
                                                  const struct halite_page_set *pages,
                                                  const struct halite_layout *layout,
                                                  uint64_t *pending, struct halite_error *err);

/* If the page is in a block that is to be copied, has that block unpacked instead. */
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
