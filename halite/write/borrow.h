/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Decides which unchanged pages an image borrows, and which it stores again to restore quickly. */
#ifndef HALITE_BORROW_H
#define HALITE_BORROW_H

#include "halite/write/compare.h"

struct halite_borrowing {
    const struct halite_parent *parent;
    const struct halite_page_set *pages;
    const struct halite_trace *order; /* With each memory block once at most. */
    uint32_t memory_block_pages;
    struct halite_block_reuse *reuse; /* Optional. Its choice is made final. */
};

/*
 * `sources` comes as from halite_compare(). It is left with the block reference plus 1 in place of
 * each block that is borrowed, and 0 for each page that is to be stored. Clear the block references
 * even on failure.
 */
bool halite_borrow(const struct halite_borrowing *request, uint32_t *sources,
                   struct halite_block_refs *refs, struct halite_error *err);

#endif
