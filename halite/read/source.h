/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Where the engine's bytes come from: byte ranges, read asynchronously. For one thread at a time.
 */
#ifndef HALITE_SOURCE_H
#define HALITE_SOURCE_H

#include <stdint.h>

#include "halite/base/error.h"

/* The most reads that may be submitted and not yet reaped. */
#define HALITE_SOURCE_DEPTH 64u

/* A read and its buffer belong to the source from when it is submitted until it is reaped. */
struct halite_read {
    uint64_t offset; /* From the start of the image. */
    uint32_t length;
    uint8_t *buffer;
    bool bulk; /* Nothing waits for it, so spare the submitting thread its work. */

    int32_t result; /* Bytes read, which may be fewer than asked for; or a negative errno. */
    struct halite_read *next; /* For the source's use. */
};

struct halite_source {
    void (*submit)(struct halite_source *source, struct halite_read *read);
    /* A finished read, or NULL. */
    struct halite_read *(*reap)(struct halite_source *source);
    /* Every read must have been reaped. */
    void (*destroy)(struct halite_source *source);
    int ready_fd; /* Readable when there may be something to reap. */
};

/* The image starts at `base` in `fd`, which is borrowed. */
struct halite_source *halite_source_new_uring(int fd, uint64_t base, struct halite_error *err);
struct halite_source *halite_source_new_threads(int fd, uint64_t base, struct halite_error *err);

/* The first of those two that is wanted and works, with the kernel's own read-ahead turned off. */
struct halite_source *halite_source_new(int fd, uint64_t base, bool io_uring,
                                        struct halite_error *err);
void halite_source_free(struct halite_source *source);

#endif
