/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Where an image's bytes come from. Everything that reads an image reads it through one of these:
 * by waiting, as here, or through a queue (queue.h). Offsets count from the start of the image.
 */
#ifndef HALITE_SOURCE_H
#define HALITE_SOURCE_H

#include <stdatomic.h>

#include "halite/base/io.h"

#define HALITE_UNKNOWN_BYTES UINT64_MAX

/* A kind of source starts its own struct with this one, in memory from malloc(). */
struct halite_source {
    /* One attempt, from any thread. Returns the count read, which is 0 only at the end, or -1. */
    ssize_t (*read)(struct halite_source *source, void *buffer, size_t length, uint64_t offset,
                    struct halite_error *err);
    uint64_t bytes;    /* HALITE_UNKNOWN_BYTES if it can be read only once, front to back. */
    uint32_t retry_ms; /* How long a read may fail before its data counts as lost. */

    int fd;        /* Closed with the source; or -1. */
    bool is_file;  /* So the kernel can be asked for the image itself, */
    uint64_t base; /* which starts here in `fd`. */

    atomic_uint other_references;
};

/* The image runs from `base` to the end of a regular file. The source has a duplicate of `fd`. */
struct halite_source *halite_source_from_file(int fd, uint64_t base, uint32_t retry_ms,
                                              struct halite_error *err);

/* A pipe, or anything else that is read front to back. What `input` points to is borrowed. */
struct halite_source *halite_source_from_input(struct halite_input input, struct halite_error *err);

/* Each reference is freed once. */
struct halite_source *halite_source_ref(struct halite_source *source);
void halite_source_free(struct halite_source *source);

/* Waits out failures for `retry_ms`. Stops early only at the end, and says how much it read. */
bool halite_source_read_up_to(struct halite_source *source, void *buffer, size_t length,
                              uint64_t offset, size_t *done, struct halite_error *err);

/* The same, but a premature end is HALITE_CORRUPT. */
bool halite_source_read(struct halite_source *source, void *buffer, size_t length, uint64_t offset,
                        struct halite_error *err);

/* Hints: that the caller sizes its own reads and wants no more; that it will soon read a range. */
void halite_source_expect_random(struct halite_source *source);
void halite_source_expect(struct halite_source *source, uint64_t offset, uint64_t length);

#endif
