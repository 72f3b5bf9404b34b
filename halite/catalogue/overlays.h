/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The record of the overlays that Halite has made outside any catalogue: for clones, for checkpoint
 * files and for their restores. It lets a delete see them in whichever directory they are, and
 * whether or not libvirt knows their domains. Each has a file of its own, so there is no lock.
 *
 *   ROOT/overlays/HASH   is named after the SHA-256 of the overlay's path. It holds that path,
 *                        that of its backing file and its mount point, each ending with a zero byte
 */
#ifndef HALITE_CATALOGUE_OVERLAYS_H
#define HALITE_CATALOGUE_OVERLAYS_H

#include "halite/catalogue/catalogue.h"

/* Before the overlay is made. `backing` may be "". */
bool halite_overlay_record(const char *root, const char *path, const char *backing,
                           struct halite_error *err);
bool halite_overlay_is_recorded(const char *root, const char *path);
/* After it has been removed. */
void halite_overlay_forget(const char *root, const char *path);

struct halite_overlay {
    char *path;
    /* NULL unless its file system is not mounted. Then, what it lay on when it was made. */
    char *backing;
};

/* Of struct halite_overlay. Those that have been removed some time ago are forgotten. */
GPtrArray *halite_overlays_list(const char *root, struct halite_error *err);

/* Whether a file has been removed. Not if its directory is missing too, as on a file system that
 * is not mounted. */
bool halite_file_is_gone(const char *path);

#endif
