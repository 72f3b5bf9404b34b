/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The chunks of a domain's disk that its guest read first after the last restore, kept in the
 * remote for the next one, of any checkpoint and on any host. It is only a hint, so nothing here
 * fails.
 */
#ifndef HALITE_REMOTE_READ_ORDER_H
#define HALITE_REMOTE_READ_ORDER_H

#include "halite/remote/chunks.h"
#include "halite/remote/manifest.h"

#define HALITE_READ_ORDERS "read-orders"
#define HALITE_MAX_READ_ORDER 1024u

/* What its key in that folder is made from. */
void halite_read_order_hash(const struct halite_manifest *manifest, const struct halite_part *disk,
                            uint8_t hash[HALITE_HASH_BYTES]);

struct halite_ordered_disk {
    struct halite_transfer *transfer;
    const struct halite_manifest *manifest;
    const struct halite_part *part;
    const struct halite_chunk_map *map;
};

/* These are of size_t: entries of the map. The chunks that this disk lacks are left out. */
GArray *halite_read_order_get(const struct halite_ordered_disk *disk);
void halite_read_order_put(const struct halite_ordered_disk *disk, const GArray *entries);

#endif
