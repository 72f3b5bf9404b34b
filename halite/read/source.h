/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Where an image's bytes come from. Everything that reads an image reads it through one of these:
 * by waiting, as here, or through a queue (queue.h). Offsets count from the start of the image.
 */
#ifndef HALITE_SOURCE_H
#define HALITE_SOURCE_H

#include <stdatomic.h>

#include "halite/base/io.h"
#include "halite/format/block-refs.h"

#define HALITE_UNKNOWN_BYTES UINT64_MAX

struct halite_source;

/* A range of one source that is read from another. */
struct halite_span {
    uint64_t offset, bytes;
    struct halite_source *source;
    uint64_t position; /* In that one. */
};

/* What follows the end of an incremental image in its source: the blocks that it borrows. */
struct halite_annex {
    struct halite_source *ancestors[HALITE_MAX_ANCESTORS]; /* Each is a reference. */
    uint32_t ancestor_count;
    struct halite_span *spans; /* End to end. */
    size_t span_count;
};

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

    struct halite_annex annex; /* Set before threads share the source. `bytes` includes it. */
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
DEFINE_AUTO(halite_source)

/* The longest start of a range that lies in one place: in the source itself, or in an ancestor. */
struct halite_span halite_source_locate(struct halite_source *source, uint64_t offset,
                                        uint64_t bytes);

/* As `read`, for a range that may lie in the annex. */
ssize_t halite_source_try(struct halite_source *source, void *buffer, size_t length,
                          uint64_t offset, struct halite_error *err);

/* Waits out failures for `retry_ms`. Stops early only at the end, and says how much it read. */
bool halite_source_read_up_to(struct halite_source *source, void *buffer, size_t length,
                              uint64_t offset, size_t *done, struct halite_error *err);

/* The same, but a premature end is HALITE_CORRUPT. */
bool halite_source_read(struct halite_source *source, void *buffer, size_t length, uint64_t offset,
                        struct halite_error *err);

/* Writes a range at the position of `fd`. */
bool halite_source_copy(struct halite_source *source, uint64_t offset, uint64_t length, int fd,
                        struct halite_error *err);

/* Hints: that the caller sizes its own reads and wants no more; that it will soon read a range. */
void halite_source_expect_random(struct halite_source *source);
void halite_source_expect(struct halite_source *source, uint64_t offset, uint64_t length);

#endif
