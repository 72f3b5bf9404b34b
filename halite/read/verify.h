/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Checks a whole image. */
#ifndef HALITE_VERIFY_H
#define HALITE_VERIFY_H

#include "halite/read/reader.h"

struct halite_verify_observer {
    /* Optional. Called once for each damaged block; the error names it. */
    void (*damage)(void *opaque, const struct halite_error *err);
    /* Optional. Called after each block. Returning false cancels. */
    bool (*progress)(void *opaque, uint64_t done_bytes, uint64_t total_bytes);
    void *opaque;
};

/*
 * Reads and decompresses every block and holds it against the index, on all processors. With what
 * opening the reader checked, that covers every byte, and all that it borrows. The observer, which
 * may be NULL, is called from any thread, one call at a time.
 */
bool halite_verify(struct halite_reader *reader, const struct halite_verify_observer *observer,
                   struct halite_error *err);

/*
 * The same, but damaged blocks are summed up in `*damage`, which otherwise gets HALITE_OK. With
 * `damaged`, it sets their bits and decompresses nothing, which is enough to find what storage did.
 */
bool halite_verify_blocks(struct halite_reader *reader,
                          const struct halite_verify_observer *observer, uint64_t *damaged,
                          struct halite_error *damage, struct halite_error *err);

/* Checks the checksums of all the blocks of a partial image, and counts them. */
bool halite_verify_partial_image(struct halite_source *source, uint32_t *block_count,
                                 struct halite_error *err);

#endif
