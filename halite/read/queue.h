/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Reads ranges of a source without waiting for them. A read is tried once: its owner, who knows
 * what depends on it, decides with retry.h when to try again. For one thread at a time.
 */
#ifndef HALITE_QUEUE_H
#define HALITE_QUEUE_H

#include "halite/read/queue-driver.h"

struct halite_queue;
/* Uses io_uring if that is wanted and works for the source, and threads otherwise. */
struct halite_queue *halite_queue_new(struct halite_source *source, bool io_uring,
                                      struct halite_error *err);
/* Never waits for storage: reads in flight are left to a thread that frees them when they end. */
void halite_queue_free(struct halite_queue *queue);
DEFINE_AUTO(halite_queue)

/* Readable when there may be something to reap. */
int halite_queue_ready_fd(const struct halite_queue *queue);

/* The result is the queue's until it is reaped. NULL if the queue is full or memory is short. */
const struct halite_read *halite_queue_submit(struct halite_queue *queue, uint64_t offset,
                                              uint32_t length, bool bulk);

/* A read that is whole or has failed, for the caller to free(); or NULL. */
struct halite_read *halite_queue_reap(struct halite_queue *queue);

#endif
