/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Disks travel as what their guest reads, cut into chunks, with a map of those that are not zeros.
 * So no image file travels, whose header could name a file of the host, and it does not matter how
 * either side has layered or merged the disk.
 */
#ifndef HALITE_REMOTE_CHUNKS_H
#define HALITE_REMOTE_CHUNKS_H

#include "halite/disk/digest.h"
#include "halite/disk/layer-file.h"
#include "halite/remote/objects.h"

struct halite_sent_disk {
    struct halite_object map;
    struct halite_digest digest; /* Which has its size. */
};

/*
 * Sends a chain of struct halite_layer, and describes what was sent. If `below` is what the remote
 * has of the chain beneath the top `depth` layers, only the chunks that those touch are read.
 */
bool halite_disk_send(struct halite_transfer *transfer, const GPtrArray *layers, unsigned depth,
                      const struct halite_sent_disk *below, struct halite_sent_disk *sent,
                      struct halite_error *err);

/*
 * Makes a chain of the right size read as `sent`, by writing to its top layer. What it has already
 * is neither fetched nor written.
 */
bool halite_disk_fetch(struct halite_transfer *transfer, const struct halite_sent_disk *sent,
                       const GPtrArray *layers, struct halite_error *err);

/* Fetches all of it, or the transfer's share, and holds that against its digest. */
bool halite_disk_verify(struct halite_transfer *transfer, const struct halite_sent_disk *sent,
                        struct halite_error *err);

/* The hashes of its chunks. */
GArray *halite_disk_list_chunks(struct halite_transfer *transfer,
                                const struct halite_sent_disk *sent, struct halite_error *err);

/* Writes it into an empty raw file. */
bool halite_disk_export(struct halite_transfer *transfer, const struct halite_sent_disk *sent,
                        int fd, struct halite_error *err);

/* How many chunks a map lists. */
size_t halite_map_entry_count(const struct halite_object *map);

/* A disk for reading at random, by any thread. It lasts as long as the process. */
struct halite_chunk_map *halite_chunk_map_open(struct halite_transfer *transfer,
                                               const struct halite_sent_disk *sent,
                                               struct halite_error *err);
/* The same from the bytes of its map, which have been held against their hash. */
struct halite_chunk_map *halite_chunk_map_decode(struct halite_transfer *transfer,
                                                 const struct halite_sent_disk *sent,
                                                 const void *bytes, struct halite_error *err);

/* The first entry that ends after this offset of the disk, or else their count. */
size_t halite_chunk_map_seek(const struct halite_chunk_map *map, uint64_t offset);
/* For the count, an empty range at the disk's end. */
struct halite_disk_range halite_chunk_map_range(const struct halite_chunk_map *map, size_t entry);
/* Gives HALITE_CHUNK_BYTES, which are as the disk's digest says. */
bool halite_chunk_map_fetch(const struct halite_chunk_map *map, size_t entry, uint8_t *chunk,
                            struct halite_error *err);

#endif
