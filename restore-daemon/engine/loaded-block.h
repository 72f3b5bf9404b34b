/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A block that has been read, on its way into the guest. The loop and one thread of a pool may
 * work on it at once: each skips the units that the other has placed.
 */
#ifndef HALITE_LOADED_BLOCK_H
#define HALITE_LOADED_BLOCK_H

#include "halite/format/unpack.h"
#include "halite/read/reader.h"
#include "restore-daemon/engine/discards.h"

struct halite_loaded_block {
    uint32_t number;
    const uint8_t *record; /* Borrowed, and unchecked. Not needed once it is expanded. */
    bool is_cold;          /* A pool is to give it to the cold installer. */

    /* Once it is expanded. */
    struct halite_block *block;
    uint8_t *pages; /* By slot. Borrowed. */

    _Atomic uint64_t placed[HALITE_MAX_BLOCK_PAGES / 64]; /* A bit for each unit. */
    struct halite_error error;                            /* What a pool made of it. */
};

void halite_loaded_block_free(struct halite_loaded_block *loaded);

/* Where loaded blocks come from and go. All threads share it. */
struct halite_placement {
    const struct halite_reader *reader;
    struct halite_installer installer, cold_installer;
    struct halite_discards *discards; /* Or NULL. Block them while using an installer. */
    _Atomic uint64_t unpacked_units;  /* A statistic. */
};

/* One thread's means of opening them. */
struct halite_placer {
    struct halite_placement *placement;
    struct halite_unpacker *unpacker;
    /* The unit that the unpacker still has, if `pages` is not NULL. */
    const uint8_t *pages;
    uint32_t block, first_slot;
};

/* A failure with HALITE_IO is the host's. Any other means that the block is damaged. */

/* Decompresses it all into `room`, which it keeps using. No other thread may have the loaded block.
 */
bool halite_loaded_block_expand(struct halite_loaded_block *loaded, struct halite_placer *placer,
                                uint8_t *room, struct halite_error *err);

bool halite_loaded_block_place(struct halite_loaded_block *loaded, struct halite_placer *placer,
                               struct halite_error *err);

struct halite_answer {
    uint64_t woken_us; /* When the page was in place. */
    bool is_whole;     /* Every unit has been placed. */
};

/*
 * Places a page, which wakes whoever waits for it, and what its unit has of the `wanted` pages
 * around it, unless either installer has had them. With `whole_unit`, then places the rest of the
 * unit while that is at hand.
 */
bool halite_loaded_block_answer(struct halite_loaded_block *loaded, struct halite_placer *placer,
                                uint32_t page, struct halite_extent wanted, bool whole_unit,
                                struct halite_answer *answer, struct halite_error *err);

#endif
