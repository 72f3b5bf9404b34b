/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Prepares an image to be the parent of a save. */
#ifndef HALITE_PARENT_H
#define HALITE_PARENT_H

#include "halite/read/verify.h"
#include "halite/write/compare.h"

/*
 * Takes the hashes from their file, and the rest from the image's index. If the file has not this
 * image's hashes, the parent is left as none. Clear it even on failure.
 */
bool halite_parent_read(struct halite_parent *parent, struct halite_reader *reader, int hashes_fd,
                        struct halite_error *err);

/*
 * The same for a saved clone, which is compared with `tmpl`, the image's memory. Reads all blocks,
 * and fails if any is damaged.
 */
bool halite_parent_from_template(struct halite_parent *parent, struct halite_reader *reader,
                                 const struct halite_template *tmpl, const struct halite_id *key,
                                 const struct halite_verify_observer *observer,
                                 struct halite_error *err);

/* Copies to an empty file all that this reads of an image, and leaves a hole for its blocks. */
bool halite_parent_copy_index(struct halite_reader *reader, int fd, struct halite_error *err);

/*
 * Reads all the blocks of an image, with its ancestors, as far as their checksums. The hashes of
 * the pages in a block that fails are changed to match no page, so that a save stores those again.
 * `*damage` says how many blocks that is and why, and has HALITE_OK if there are none.
 */
bool halite_parent_check(struct halite_reader *reader, struct halite_hashes *hashes,
                         const struct halite_verify_observer *observer, struct halite_error *damage,
                         struct halite_error *err);

/* Unpacks an image, with its ancestors, to hash its pages under a new key. Clear them either way.
 */
bool halite_parent_hash(struct halite_reader *reader, struct halite_hashes *hashes,
                        struct halite_error *err);

#endif
