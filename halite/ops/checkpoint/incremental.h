/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What QEMU needs to store only the pages that differ from an earlier image, the parent. A confined
 * QEMU may read no file of the catalogue, so it gets copies in memory.
 */
#ifndef HALITE_OPS_CHECKPOINT_INCREMENTAL_H
#define HALITE_OPS_CHECKPOINT_INCREMENTAL_H

#include "halite/base/glib.h"

struct incremental {
    int hashes_fd; /* Those of the parent's pages, which QEMU replaces with the new image's. */
    int parent_fd; /* The parent's index; -1 if the image is to be self-contained. */
    char *cache_path;
};

/*
 * `parent_path` is NULL for a first image. The cache keeps the hashes between saves; if it has not
 * the parent's, they are worked out from the parent. If that cannot be read, there is only a note.
 * All the parent's blocks are read, and none that is damaged is used.
 */
struct incremental *incremental_new(const char *parent_path, const char *cache_path,
                                    struct halite_error *err);

/* Once the save has succeeded, puts its hashes in the cache. */
void incremental_store_hashes(const struct incremental *incremental);

void incremental_free(struct incremental *incremental);
DEFINE_AUTO(incremental)

#endif
