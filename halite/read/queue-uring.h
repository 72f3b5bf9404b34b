/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A queue's driver that reads a file through io_uring. */
#ifndef HALITE_QUEUE_URING_H
#define HALITE_QUEUE_URING_H

#include "halite/read/queue-driver.h"

/* The source is borrowed. */
struct halite_queue_driver *halite_queue_uring_new(struct halite_source *source,
                                                   struct halite_error *err);

#endif
