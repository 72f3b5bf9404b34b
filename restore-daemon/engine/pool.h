/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Threads that place whole loaded blocks, for one owner. They share no lock with it, so a thread
 * that starves at a low priority holds up nothing but its own loaded blocks.
 */
#ifndef HALITE_POOL_H
#define HALITE_POOL_H

#include "restore-daemon/engine/loaded-block.h"

/* With `demote`, the threads call it first. They signal `done_fd` after each loaded block. */
struct halite_pool;
struct halite_pool *halite_pool_new(struct halite_placement *placement, void (*demote)(void),
                                    int done_fd, struct halite_error *err);
/* Waits for the loaded blocks that are being placed. The rest are left alone. */
void halite_pool_free(struct halite_pool *pool);

/* Borrows the loaded block until it is reaped. False if the first `width` threads all have enough.
 */
bool halite_pool_add(struct halite_pool *pool, struct halite_loaded_block *loaded, unsigned width);

/* A loaded block whose `error` has been filled in, or NULL. */
struct halite_loaded_block *halite_pool_reap(struct halite_pool *pool);

/* The processor time that its threads have used. */
uint64_t halite_pool_cpu_us(const struct halite_pool *pool);

/* Whether a thread has had a loaded block for far longer than a busy host explains. */
bool halite_pool_is_stuck(const struct halite_pool *pool);

#endif
