/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A disk as its guest sees it, whatever the formats of its layers. qemu-nbd does the decoding. */
#ifndef HALITE_DISK_VIEW_H
#define HALITE_DISK_VIEW_H

#include "halite/disk/model.h"

/* The unit in which disks are mapped and compared. */
#define HALITE_GRAIN_BYTES (64 * KIB)
/* The most that one call may read or write. */
#define HALITE_MAX_VIEW_IO_BYTES (4 * MIB)
#define HALITE_MAX_DISK_BYTES (256 * KIB * GIB)

/* Told often how far a long job is, unless `stage` is NULL. Failing ends the job. */
typedef bool halite_step_fn(const char *stage, uint64_t done_bytes, uint64_t total_bytes,
                            struct halite_error *err);

struct halite_view;

/*
 * Opens the struct halite_layer from `first` down, which must be all of the chain: no backing file
 * that a header names is followed, and no format is guessed. Any thread may read and write it.
 */
struct halite_view *halite_view_open(const GPtrArray *layers, unsigned first, bool is_writable,
                                     struct halite_error *err);
void halite_view_free(struct halite_view *view);
DEFINE_AUTO(halite_view)

uint64_t halite_view_bytes(const struct halite_view *view);

/*
 * Bitmaps of grains, for free(), which take only the images' tables to make: the grains that may
 * not be all zeros, and those of which any part lies in the top `depth` layers.
 */
uint64_t *halite_view_map_data(struct halite_view *view, struct halite_error *err);
uint64_t *halite_view_map_top(struct halite_view *view, unsigned depth, struct halite_error *err);

/* Past the end it reads zeros. */
bool halite_view_read(struct halite_view *view, uint8_t *buffer, size_t length, uint64_t offset,
                      struct halite_error *err);
/* Stops at the end. Zeros take no room. */
bool halite_view_write(struct halite_view *view, const uint8_t *buffer, size_t length,
                       uint64_t offset, struct halite_error *err);
bool halite_view_flush(struct halite_view *view, struct halite_error *err);

static inline bool halite_is_zero(const uint8_t *bytes, size_t length)
{
    return !length || (!bytes[0] && memcmp(bytes, bytes + 1, length - 1) == 0);
}

#endif
