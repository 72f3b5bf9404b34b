/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Which of an image's bytes a file has, and where. An image has them all. A remnant has runs of
 * block records, which its first record lists.
 */
#ifndef HALITE_HOLDING_H
#define HALITE_HOLDING_H

#include "halite/format/loans.h"

struct halite_run {
    uint64_t offset; /* In the image. */
    uint64_t bytes;
    uint64_t position; /* In the file, from its preamble. */
};

struct halite_holding {
    struct halite_preamble preamble;
    struct halite_run *runs; /* Ascending, with something between each two. */
    size_t run_count;
};

void halite_holding_free(struct halite_holding *holding);

/* The payload of a remnant's list. Its runs must exactly fill the file from `start` to `end`. */
void halite_holding_encode(const struct halite_holding *holding, struct halite_encoder *out);
bool halite_holding_decode(struct halite_decoder *in, uint64_t start, uint64_t end,
                           struct halite_holding *holding, struct halite_error *err);

/* Whether it has that record of its image, and where. */
bool halite_holding_find(const struct halite_holding *holding,
                         const struct halite_block_info *record, uint64_t *position);

/* Whether it is of that ancestor; and whether it also has every block that is borrowed from it. */
bool halite_holding_is(const struct halite_holding *holding, const struct halite_id *id);
bool halite_holding_serves(const struct halite_holding *holding, const struct halite_loans *loans,
                           uint32_t ancestor);

#endif
