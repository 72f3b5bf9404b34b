/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What to read next, and what to do with the result. Faults come first, then blocks that failed,
 * then the traced part of the image, then the rest in file order. For the engine's loop alone.
 */
#ifndef HALITE_FETCH_H
#define HALITE_FETCH_H

#include "restore-daemon/engine/blocks.h"
#include "restore-daemon/engine/options.h"

/* Everything is borrowed, and the options may change. */
struct halite_fetch;
struct halite_fetch *halite_fetch_new(struct halite_blocks *blocks, struct halite_lookup *lookup,
                                      const struct halite_engine_options *options,
                                      struct halite_error *err);
void halite_fetch_free(struct halite_fetch *fetch);

/* Takes a queue to read through. What the one before it has in flight is asked for again. */
void halite_fetch_use(struct halite_fetch *fetch, struct halite_queue *queue);
int halite_fetch_ready_fd(const struct halite_fetch *fetch);

/* These start a read for a fault, if there is room. The block must be ABSENT or FAILED. */
void halite_fetch_demand(struct halite_fetch *fetch, uint32_t block);
void halite_fetch_demand_map(struct halite_fetch *fetch, uint32_t part);

/* The same for a part that no fault waits for, so it is patient. Returns whether there is hope. */
bool halite_fetch_ask_for_map(struct halite_fetch *fetch, uint32_t part);

/* As halite_lookup_find(), but damage becomes that part's failure. Fails for lack of memory. */
bool halite_fetch_find(struct halite_fetch *fetch, uint32_t page, struct halite_place *place,
                       struct halite_error *err);
const struct halite_failure *halite_fetch_map_failure(const struct halite_fetch *fetch,
                                                      uint32_t part);

/* Starts what is due. Returns whether something waits for time to pass. */
bool halite_fetch_advance(struct halite_fetch *fetch);
bool halite_fetch_reap(struct halite_fetch *fetch, struct halite_error *err);

/* With `hand_over`: whether it would have begun on the untraced blocks by now. */
bool halite_fetch_cold_is_due(const struct halite_fetch *fetch);

enum halite_fetch_ending {
    HALITE_FETCH_CHECKING, /* Ask again at once. */
    HALITE_FETCH_WAITING,  /* Ask again soon. */
    HALITE_FETCH_MAP_IS_LOST,
    HALITE_FETCH_ENDED,
};

/* Once every block is held or DONE: reads and checks all the page map, then frees the queue. */
enum halite_fetch_ending halite_fetch_end(struct halite_fetch *fetch);

/* Looks again from the start for blocks that are ABSENT. */
void halite_fetch_rewind(struct halite_fetch *fetch);

#endif
