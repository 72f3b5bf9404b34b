/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Recently decompressed blocks. While the engine records, it installs one memory block for each
 * fault, and without these would decompress a locality block each time.
 */
#ifndef HALITE_SHELF_H
#define HALITE_SHELF_H

#include "halite/format/block.h"
#include "halite/format/unpack.h"

struct halite_shelved {
    struct halite_block *block; /* Its units' stored bytes are gone. */
    uint8_t *bytes;             /* Its pages, by slot. */
};

struct halite_shelf;
struct halite_shelf *halite_shelf_new(uint32_t block_count, struct halite_error *err);
void halite_shelf_free(struct halite_shelf *shelf);

/* The result, if not NULL, is valid until the next block is added. */
const struct halite_shelved *halite_shelf_find(struct halite_shelf *shelf, uint32_t number);

/* Takes the block, even on failure. */
bool halite_shelf_add(struct halite_shelf *shelf, uint32_t number, struct halite_block *block,
                      struct halite_unpacker *unpacker, struct halite_error *err);

#endif
