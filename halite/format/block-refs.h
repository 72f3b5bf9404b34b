/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What an incremental image borrows: blocks of other images, its ancestors, less some pages. */
#ifndef HALITE_FORMAT_BLOCK_REFS_H
#define HALITE_FORMAT_BLOCK_REFS_H

#include "halite/format/block.h"
#include "halite/format/record.h"

/* Each is an open file during a restore. */
#define HALITE_MAX_ANCESTORS 16u

struct halite_block_ref {
    uint32_t ancestor;
    struct halite_block_info record; /* As the ancestor has it, but for the origin. */
    size_t first_hidden;
    uint32_t hidden_count; /* Fewer than its pages and copies. */
};

/* All zeros is none. */
struct halite_block_refs {
    /* A save chooses among those of its parent, and the parent itself. */
    struct halite_id ancestors[HALITE_MAX_ANCESTORS + 1];
    uint32_t ancestor_count;
    struct halite_block_ref *items;
    uint32_t count;
    uint32_t *hidden;
    size_t hidden_count;
    bool has_template_key; /* The image is a saved clone, and this gets its ancestors. */
    struct halite_id template_key;
};

static inline uint32_t halite_block_ref_live_pages(const struct halite_block_ref *ref)
{
    return halite_block_info_pages(&ref->record) - ref->hidden_count;
}

struct halite_hidden halite_block_ref_hidden(const struct halite_block_refs *refs,
                                             const struct halite_block_ref *ref);

void halite_block_refs_encode(const struct halite_block_refs *refs, struct halite_encoder *out);
/* Leaves malformed input to the caller's check of `in`. Clear the block references even on failure.
 */
bool halite_block_refs_decode(struct halite_decoder *in, bool has_template_key,
                              struct halite_block_refs *refs, struct halite_error *err);
void halite_block_refs_clear(struct halite_block_refs *refs);

#endif
