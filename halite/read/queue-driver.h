/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A read, and what carries out those of a queue. */
#ifndef HALITE_QUEUE_DRIVER_H
#define HALITE_QUEUE_DRIVER_H

#include <sys/queue.h>

#include "halite/read/source.h"

/* The most reads that may be submitted and not yet reaped. */
#define HALITE_QUEUE_DEPTH 64u

struct halite_read {
    uint64_t offset;
    uint32_t length;
    bool bulk;                 /* Nothing waits for it, so spare the submitting thread its work. */
    struct halite_error error; /* HALITE_OK if it is whole. */
    unsigned references;       /* For whoever reaps it. */

    /* The queue's and its driver's. */
    uint32_t done;
    ssize_t result; /* Of the latest attempt, as from a source. */
    STAILQ_ENTRY(halite_read) link;

    uint8_t bytes[];
};

struct halite_queue_driver {
    /* Starts one attempt at what is not yet done. */
    void (*submit)(struct halite_queue_driver *driver, struct halite_read *read);
    /* A read whose attempt is over, or NULL. */
    struct halite_read *(*reap)(struct halite_queue_driver *driver);
    /* Every read must have been reaped. */
    void (*destroy)(struct halite_queue_driver *driver);
    int ready_fd;
};

/* Through io_uring, for a file; on a few threads, for any source. The source is borrowed. */
struct halite_queue_driver *halite_queue_uring_new(struct halite_source *source,
                                                   struct halite_error *err);
struct halite_queue_driver *halite_queue_threads_new(struct halite_source *source,
                                                     struct halite_error *err);

#endif
