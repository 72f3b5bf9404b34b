/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Fills the base of a stub from a remote, and lets a guest read it meanwhile. */
#ifndef HALITE_REMOTE_LAZY_DISK_H
#define HALITE_REMOTE_LAZY_DISK_H

#include "halite/remote/chunks.h"
#include "halite/remote/manifest.h"

/*
 * Goes on from what the base's trailer records, and makes a request only if that lacks the map. The
 * arguments are borrowed, and the result lasts as long as the process.
 */
struct halite_lazy_disk *halite_lazy_disk_open(struct halite_transfer *transfer,
                                               const struct halite_manifest *manifest,
                                               const struct halite_part *part, int base_fd,
                                               struct halite_error *err);

const struct halite_chunk_map *halite_lazy_disk_map(const struct halite_lazy_disk *disk);

/* For any thread. The range is within that entry of the map. After a failure, try again. */
bool halite_lazy_disk_read(struct halite_lazy_disk *disk, size_t entry, void *buffer, size_t length,
                           uint64_t offset, struct halite_error *err);

/*
 * Returns when the trailer records every chunk, however long the remote is away; or fails if the
 * base cannot be synced, and then the process has to end. While `is_link_wanted`, it takes little.
 */
bool halite_lazy_disk_fill(struct halite_lazy_disk *disk, bool (*is_link_wanted)(void),
                           struct halite_error *err);

#endif
