/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Hands the blocks that have been read to the pools, or keeps cold ones packed until there is time
 * for them. An engine that does not pack may be able to lower a thread's priority instead: then
 * cold memory has a pool of its own. For the engine's loop alone.
 */
#ifndef HALITE_DISPATCH_H
#define HALITE_DISPATCH_H

#include "restore-daemon/engine/blocks.h"
#include "restore-daemon/engine/options.h"

/* Everything is borrowed, and the options may change. `done_fd` says when to reap. */
struct halite_dispatch;
struct halite_dispatch *halite_dispatch_new(struct halite_blocks *blocks,
                                            struct halite_placement *placement,
                                            const struct halite_engine_options *options,
                                            int done_fd, struct halite_error *err);
void halite_dispatch_free(struct halite_dispatch *dispatch);

bool halite_dispatch_reap(struct halite_dispatch *dispatch, struct halite_error *err);

/* Sets *more if the loop is to come back at once, and *timed if something waits for time to pass.
 */
bool halite_dispatch_advance(struct halite_dispatch *dispatch, bool *more, bool *timed,
                             struct halite_error *err);

bool halite_dispatch_is_stuck(const struct halite_dispatch *dispatch);

#endif
