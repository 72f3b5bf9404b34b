/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What an incremental image borrows: blocks of other images, its ancestors, less some pages. */
#ifndef HALITE_LOANS_H
#define HALITE_LOANS_H

#include "halite/format/block.h"
#include "halite/format/record.h"

/* Each is an open file during a restore. */
#define HALITE_MAX_ANCESTORS 16u

struct halite_loan {
    uint32_t ancestor;
    struct halite_block_info record; /* As the ancestor has it, but for the origin. */
    size_t first_hidden;
    uint32_t hidden_count; /* Fewer than its pages and copies. */
};

/* All zeros is none. */
struct halite_loans {
    /* A save chooses among those of its parent, and the parent itself. */
    struct halite_id ancestors[HALITE_MAX_ANCESTORS + 1];
    uint32_t ancestor_count;
    struct halite_loan *items;
    uint32_t count;
    uint32_t *hidden;
    size_t hidden_count;
};

static inline uint32_t halite_loan_live_pages(const struct halite_loan *loan)
{
    return loan->record.page_count + loan->record.copy_count - loan->hidden_count;
}

struct halite_hidden halite_loan_hidden(const struct halite_loans *loans,
                                        const struct halite_loan *loan);

void halite_loans_encode(const struct halite_loans *loans, struct halite_encoder *out);
/* Leaves malformed input to the caller's check of `in`. Clear the loans even on failure. */
bool halite_loans_decode(struct halite_decoder *in, struct halite_loans *loans,
                         struct halite_error *err);
void halite_loans_clear(struct halite_loans *loans);

#endif
