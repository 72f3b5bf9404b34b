/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Has QEMU store only what differs from an earlier image. A confined QEMU may read no file of the
 * catalogue, so it gets copies in memory: of that image's index, and of the hashes of its pages.
 */
#ifndef HALITE_OPS_CHECKPOINT_INCREMENT_H
#define HALITE_OPS_CHECKPOINT_INCREMENT_H

#include "halite/virt/connection.h"

/*
 * Before the pause. `parent_path` is NULL for a first image. The cache keeps the hashes between
 * saves; if it has not the parent's, they are worked out from the parent. If that cannot be read,
 * or QEMU is too old, there is a note and the image will be self-contained. All the parent's blocks
 * are read, and none that is damaged is borrowed.
 */
struct increment;
struct increment *increment_offer(virDomain *domain, const char *parent_path,
                                  const char *cache_path, struct halite_error *err);

/* For halite-save. */
void increment_add_arguments(const struct increment *increment, json_object *arguments);

/* Once the save has succeeded, puts its hashes in the cache. */
void increment_keep(struct increment *increment);

/* Takes back what QEMU has not used. */
void increment_free(struct increment *increment);
DEFINE_AUTO(increment)

#endif
