/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Hands RAM from an engine that has read all of its image to a save, which copies the blocks that
 * are still packed. First every page has to be in the guest, or zero, or in a block that is still
 * just what the image had. The loop then rests until the save has given all RAM back.
 */
#ifndef HALITE_SUSPENSION_H
#define HALITE_SUSPENSION_H

#include "halite/write/packed-memory.h"
#include "restore-daemon/engine/blocks.h"
#include "restore-daemon/engine/stage.h"

/* Everything is borrowed, and the stage is optional. `wake_fd` wakes the loop. */
struct halite_suspension;
struct halite_suspension *halite_suspension_new(struct halite_blocks *blocks,
                                                const struct halite_placement *placement,
                                                struct halite_stage *stage,
                                                const struct halite_uffd_ram *ram, int wake_fd,
                                                struct halite_error *err);
void halite_suspension_free(struct halite_suspension *self);

/* These two are for the loop, with discards blocked. */

/*
 * For an engine that reads no more, and has settled the frames that are complete. Does a little,
 * and returns whether to come back at once.
 */
bool halite_suspension_advance(struct halite_suspension *self);

/* After that: while this returns true, the loop must do nothing but report and wait. */
bool halite_suspension_holds(struct halite_suspension *self);

/* The rest are for any thread. */

/* Says whether a save is near. If so, the loop does meanwhile what would lengthen the pause. */
void halite_suspension_expect(struct halite_suspension *self, bool is_near);

/* 1 once it has done that, 0 until then, and -1 if the host has too little memory for it. */
int halite_suspension_is_prepared(struct halite_suspension *self, struct halite_error *err);

/* Whether a save is near or under way, so that nothing should be unpacked in idle time. */
bool halite_suspension_is_wanted(struct halite_suspension *self);

/* Waits for the loop. NULL if nothing is left packed, or the engine cannot get that far. */
const struct halite_suspended_restore *halite_suspension_begin(struct halite_suspension *self);

#endif
