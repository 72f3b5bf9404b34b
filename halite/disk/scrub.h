/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Silent corruption changes no file's size or time, so only reading finds it. A disk that is too
 * large to read at every command is read a few parts at a time, in rotation. The format is in
 * docs/internals/disk-checks.md.
 */
#ifndef HALITE_DISK_SCRUB_H
#define HALITE_DISK_SCRUB_H

#include "halite/disk/digest.h"

/* All zeros is none. */
struct halite_scrub {
    struct halite_sums sums;
    unsigned next; /* The part to read next. */
};

/* Whether its sums are those of the disk with this digest. */
bool halite_scrub_is_of(const struct halite_scrub *scrub, const char *digest);

/* How many parts of a chain come to about so much data. 0 if we may not read it. */
unsigned halite_scrub_count_parts(const GPtrArray *layers, uint64_t bytes);

/* Reads the next `count` parts. Fails with HALITE_CORRUPT unless they have their sums. */
bool halite_scrub_run(struct halite_scrub *scrub, const GPtrArray *layers, unsigned count,
                      struct halite_error *err);

/* The caller frees the text with g_free(). Text that is NULL or malformed gives none. */
char *halite_scrub_encode(const struct halite_scrub *scrub);
struct halite_scrub halite_scrub_decode(const char *text);

#endif
