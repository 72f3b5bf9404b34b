/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * An object as a byte source. It is fetched in pieces, each checked against a list of their hashes,
 * and kept in the host's cache. Processes that want the same piece fetch it once between them.
 */
#ifndef HALITE_REMOTE_CACHED_OBJECT_H
#define HALITE_REMOTE_CACHED_OBJECT_H

#include "halite/read/source.h"
#include "halite/remote/cache.h"
#include "halite/remote/manifest.h"

#define HALITE_PIECE_BYTES (256 * KIB)
/* A good size for a request that nothing is waiting for. */
#define HALITE_RUN_BYTES (4 * HALITE_PIECE_BYTES)

/* Sends the list for a file, from `offset` to its end. */
bool halite_pieces_send(struct halite_transfer *transfer, int fd, uint64_t offset,
                        struct halite_object *pieces, struct halite_error *err);

/*
 * `transfer` is borrowed, and `cache` may be NULL. Any thread may read the source. If the part has
 * no list of pieces, what is read is neither checked nor cached.
 */
struct halite_source *halite_cached_object_open(struct halite_transfer *transfer,
                                                const struct halite_part *part,
                                                const struct halite_cache *cache,
                                                struct halite_error *err);

/* Opening makes no request. This fetches the list, and comes before any read. */
bool halite_cached_object_load(struct halite_source *cached, struct halite_error *err);

/* Takes the part out of the cache. */
void halite_cached_object_evict(const struct halite_transfer *transfer,
                                const struct halite_part *part, const struct halite_cache *cache);

/* Whether what is read stays in the cache. */
bool halite_cached_object_is_kept(const struct halite_source *cached);

/* Writes a range to that offset after `base` in `fd`, with many requests at once. */
bool halite_cached_object_copy(struct halite_source *cached, uint64_t offset, uint64_t bytes,
                               int fd, uint64_t base, struct halite_error *err);

#endif
