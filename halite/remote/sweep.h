/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Removes from a remote what Halite has put there, and none of its checkpoints needs. */
#ifndef HALITE_REMOTE_SWEEP_H
#define HALITE_REMOTE_SWEEP_H

#include "halite/remote/cache.h"
#include "halite/remote/index.h"

struct halite_sweep_result {
    _Atomic uint64_t freed_bytes;
    _Atomic unsigned foreign_count; /* Of files that are named like ours, but not known to be. */
    unsigned leased_count;          /* Of deleted checkpoints that guests are still reading. */
};

/*
 * `lock` is a sweep's, and the index has its own. Unless it can tell what every checkpoint needs,
 * it removes nothing. What it removes also leaves the cache. The caller saves the index.
 */
bool halite_sweep(struct halite_index *index, struct halite_lock *lock,
                  const struct halite_cache *cache, struct halite_sweep_result *swept,
                  struct halite_error *err);

#endif
