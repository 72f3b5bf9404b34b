/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A pushed checkpoint's memory, read where it is. */
#ifndef HALITE_REMOTE_REMOTE_IMAGE_H
#define HALITE_REMOTE_REMOTE_IMAGE_H

#include "halite/read/reader.h"
#include "halite/remote/cached-object.h"

/* Whether it has memory, and lists of pieces for all of that. */
bool halite_remote_image_has_pieces(const struct halite_manifest *manifest);

/* With its ancestors attached. The arguments are as for halite_cached_object_open().
 * `files_opened`, unless it is NULL, is called between opening the cache and the first request. */
struct halite_reader *halite_remote_image_open(struct halite_transfer *transfer,
                                               const struct halite_manifest *manifest,
                                               const struct halite_cache *cache,
                                               void (*files_opened)(void),
                                               struct halite_error *err);

/* Writes an index-only image of it, at the position of `fd`. */
bool halite_remote_image_write_index_only(const struct halite_reader *reader, int fd,
                                          struct halite_error *err);

/* Brings the traced blocks, or else the others, into the cache: in order, and `width` runs at once.
 */
bool halite_remote_image_prefetch(const struct halite_reader *reader, bool is_traced,
                                  unsigned width, struct halite_error *err);

#endif
