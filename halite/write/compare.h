/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Finds the pages that are the same as in an earlier image, by their contents. */
#ifndef HALITE_COMPARE_H
#define HALITE_COMPARE_H

#include "halite/format/metadata.h"
#include "halite/guest/memory.h"
#include "halite/host/template.h"
#include "halite/write/block-reuse.h"
#include "halite/write/hashes.h"

/* The image that a save is compared with. All zeros is none. */
struct halite_parent {
    struct halite_block_refs
        blocks; /* All of them, by number, as block references. It is the last ancestor. */
    struct halite_extent *extents; /* Its page map. */
    size_t extent_count;
    struct halite_hashes hashes; /* One for each page of that. */
    /* Borrowed. For a saved clone, its memory takes the place of the hashes; else NULL. */
    const struct halite_template *tmpl;
};

void halite_parent_clear(struct halite_parent *parent);

/*
 * Reads all of `pages`, on all processors, and fills in `hashes` under the key that it has, which
 * must be the parent's if there is one. Returns, by rank, the parent's block that has the same page
 * plus 1, or HALITE_ZERO_PAGE, or else 0. The caller frees that. `packed` is optional. With a
 * template, `hashes` is left empty.
 */
uint32_t *halite_compare(const struct halite_memory *memory,
                         const struct halite_packed_memory *packed,
                         const struct halite_page_set *pages, const struct halite_parent *parent,
                         struct halite_hashes *hashes, struct halite_error *err);

#endif
