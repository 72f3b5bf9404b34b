/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Where each block of the image has got to. For the engine's loop alone.
 *
 *   ABSENT -> READING -> URGENT or COLD -> PLACING -> DONE
 *
 * A read or a placing that fails leads to FAILED, and from there to READING. While the engine
 * records, a block that was read becomes SHELVED if a fault needs it, and else ABSENT again.
 *
 * A COLD block that is not to be placed yet becomes PACKED. From then until it is DONE its record
 * is held in memory, and never read again: after FAILED comes URGENT.
 */
#ifndef HALITE_BLOCKS_H
#define HALITE_BLOCKS_H

#include <sys/queue.h>

#include "halite/read/queue.h"
#include "halite/read/retry.h"
#include "restore-daemon/common/stats.h"
#include "restore-daemon/engine/loaded-block.h"
#include "restore-daemon/engine/packed.h"

enum halite_block_state {
    HALITE_BLOCK_ABSENT,
    HALITE_BLOCK_READING,
    HALITE_BLOCK_URGENT, /* Read, and traced or asked for. */
    HALITE_BLOCK_COLD,   /* Read. */
    HALITE_BLOCK_PACKED, /* Read and checked. */
    HALITE_BLOCK_SHELVED,
    HALITE_BLOCK_PLACING, /* A pool has its loaded block. */
    HALITE_BLOCK_FAILED,
    HALITE_BLOCK_DONE,
    HALITE_BLOCK_STATES,
};

struct halite_slot {
    TAILQ_ENTRY(halite_slot) link;      /* Among those in its state, unless that is ABSENT. */
    struct halite_loaded_block *loaded; /* From URGENT to PLACING, and while it is held. */
    struct halite_read *read;           /* What has the loaded block's record, unless it is held. */
    struct halite_failure *failure;     /* Until that is overcome. */
    uint8_t state;
    bool was_read, was_demanded, is_held;
    uint16_t discarded_pages;
    /* Faults that have taken some of its pages and left it packed. */
    uint8_t fault_count, streak;
    uint16_t taken_pages;
    uint64_t latest_fault; /* Its number among all faults. */
};

/* Others read these fields, and change only the statistics and what faults have done. */
struct halite_blocks {
    const struct halite_image_info *info;
    struct halite_slot *slots;
    TAILQ_HEAD(, halite_slot) by_state[HALITE_BLOCK_STATES]; /* The oldest first. */
    uint64_t buffered_bytes;                                 /* Read, and not yet placed. */
    uint8_t *block_cache; /* The pages of expanded loaded blocks, while there are any. */
    uint64_t block_cache_pages, block_cache_used_pages;
    uint32_t expanded_count;
    uint64_t stored_pages;        /* Of all blocks, with copies. */
    struct halite_packed *packed; /* Or NULL, if no block may be held. */
    uint32_t held_count;
    uint32_t hot_left; /* Traced blocks that are not DONE. */
    struct halite_engine_stats stats;
    struct halite_error latest_loss;
};

/* It can hold blocks if it `packs`, and the host has the addresses for that. */
struct halite_blocks *halite_blocks_new(const struct halite_image_info *info, bool packs,
                                        struct halite_error *err);
/* No pool may have a loaded block. */
void halite_blocks_free(struct halite_blocks *blocks);

bool halite_blocks_is_hot(const struct halite_blocks *blocks, uint32_t block);
bool halite_blocks_are_done(const struct halite_blocks *blocks);

/* Takes the traced blocks as DONE, since another engine has placed them. */
void halite_blocks_skip_hot(struct halite_blocks *blocks);

/* The block that has been longest in a state, or HALITE_NO_BLOCK. */
uint32_t halite_blocks_first(const struct halite_blocks *blocks, enum halite_block_state state);

void halite_blocks_move_all(struct halite_blocks *blocks, enum halite_block_state from,
                            enum halite_block_state to);

/* Puts it last in that state, or first; and lets go of what it no longer needs there. */
void halite_blocks_move(struct halite_blocks *blocks, uint32_t block,
                        enum halite_block_state state);
void halite_blocks_move_first(struct halite_blocks *blocks, uint32_t block,
                              enum halite_block_state state);

/* Takes a whole read of the blocks from `first` to `end`, even on failure. */
bool halite_blocks_arrive(struct halite_blocks *blocks, uint32_t first, uint32_t end,
                          struct halite_read *read, bool urgent, struct halite_error *err);

/* Expands a block that has been read, and moves it to SHELVED. That may make all others ABSENT. */
bool halite_blocks_shelve(struct halite_blocks *blocks, uint32_t block,
                          struct halite_placer *placer, struct halite_error *err);

/* Moves a COLD block, whose record has been checked, to PACKED. */
void halite_blocks_pack(struct halite_blocks *blocks, uint32_t block);
uint64_t halite_blocks_packed_pages(const struct halite_blocks *blocks);

/* One more of its pages is not wanted. A PACKED block that has no other is DONE. */
void halite_blocks_discard_page(struct halite_blocks *blocks, uint32_t block);

/* Moves it to FAILED, as for halite_failure_note(). */
bool halite_blocks_fail(struct halite_blocks *blocks, uint32_t block,
                        const struct halite_error *cause, uint32_t limit_ms,
                        struct halite_error *err);

#endif
