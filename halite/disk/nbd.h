/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A disk as its guest sees it, whatever the formats of its layers. qemu-nbd does the decoding. */
#ifndef HALITE_DISK_NBD_H
#define HALITE_DISK_NBD_H

#include "halite/disk/model.h"

/* The unit in which disks are mapped and compared. */
#define HALITE_DISK_BLOCK_BYTES (64 * KIB)
#define HALITE_MAX_DISK_BYTES (256 * KIB * GIB)

struct halite_nbd;

/*
 * Opens the struct halite_layer from `first` down, which must be all of the chain: no backing file
 * that a header names is followed, and no format is guessed. Any thread may read and write it.
 */
struct halite_nbd *halite_nbd_open(const GPtrArray *layers, unsigned first, bool is_writable,
                                   struct halite_error *err);
void halite_nbd_free(struct halite_nbd *nbd);
DEFINE_AUTO(halite_nbd)

/* Serves all of such a chain read-only to whoever connects. Returns as program_start_server(). */
pid_t halite_nbd_serve(const GPtrArray *layers, int listener, struct halite_error *err);

uint64_t halite_nbd_bytes(const struct halite_nbd *nbd);

/*
 * Bitmaps of blocks, for free(), which take only the images' tables to make: the blocks that may
 * not be all zeros, and those of which any part lies in the top `depth` layers.
 */
uint64_t *halite_nbd_map_data(struct halite_nbd *nbd, struct halite_error *err);
uint64_t *halite_nbd_map_top(struct halite_nbd *nbd, unsigned depth, struct halite_error *err);

/* Past the end it reads zeros. */
bool halite_nbd_read(struct halite_nbd *nbd, uint8_t *buffer, size_t length, uint64_t offset,
                     struct halite_error *err);
/* At most 32 MiB. Stops at the end. Zeros take no room. */
bool halite_nbd_write(struct halite_nbd *nbd, const uint8_t *buffer, size_t length, uint64_t offset,
                      struct halite_error *err);
bool halite_nbd_flush(struct halite_nbd *nbd, struct halite_error *err);

static inline bool halite_is_zero(const uint8_t *bytes, size_t length)
{
    return !length || (!bytes[0] && memcmp(bytes, bytes + 1, length - 1) == 0);
}

#endif
