/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A queue's driver that reads on a few threads, from any source. */
#ifndef HALITE_QUEUE_THREADS_H
#define HALITE_QUEUE_THREADS_H

#include "halite/read/queue-driver.h"

/* The source is borrowed. */
struct halite_queue_driver *halite_queue_threads_new(struct halite_source *source,
                                                     struct halite_error *err);

#endif
