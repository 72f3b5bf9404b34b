/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Settles each staged frame as soon as all the blocks that have pages in it are DONE. No pool has
 * such a block, so nothing but the loop can fill the frame as it moves. For the loop alone.
 */
#ifndef HALITE_FRAMES_H
#define HALITE_FRAMES_H

#include "restore-daemon/engine/fetch.h"
#include "restore-daemon/engine/stage.h"

/* Everything is borrowed. */
struct halite_frames;
struct halite_frames *halite_frames_new(struct halite_stage *stage,
                                        const struct halite_machine *machine,
                                        const struct halite_blocks *blocks,
                                        struct halite_fetch *fetch, struct halite_error *err);
void halite_frames_free(struct halite_frames *frames);

/* Does a little, so that faults wait for little, and says in *more whether to come back at once. */
bool halite_frames_advance(struct halite_frames *frames, bool *more, struct halite_error *err);

/* Whether every block is DONE and every frame settled. */
bool halite_frames_are_settled(const struct halite_frames *frames);

#endif
