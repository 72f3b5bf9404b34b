/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The record of the overlays that Halite has made outside any catalogue: for clones, for checkpoint
 * files and for their restores. It lets a delete see them in whichever directory they are, and
 * whether or not libvirt knows their domains. Each has a file of its own, so there is no lock.
 *
 *   ROOT/overlays/HASH   is named after the SHA-256 of the overlay's path. It holds that path,
 *                        that of its backing file and its mount point, each ending with a zero
 * byte; and in the same way, optionally, a template's id and the host's hash
 */
#ifndef HALITE_CATALOGUE_OVERLAYS_H
#define HALITE_CATALOGUE_OVERLAYS_H

#include "halite/catalogue/catalogue.h"

/*
 * Before the overlay is made. `backing` may be "". `template` is NULL, or the id of a checkpoint
 * whose memory is kept while the overlay exists, since its guest may have a save that needs that.
 */
bool halite_overlay_record(const char *root, const char *path, const char *backing,
                           const char *template, struct halite_error *err);
bool halite_overlay_is_recorded(const char *root, const char *path);
/* After it has been removed. */
void halite_overlay_forget(const char *root, const char *path);

struct halite_overlay {
    char *path;
    /* What it lay on when it was made, if it may be on another host or is not mounted; or NULL. */
    char *backing;
    char *template; /* Or "". */
};

/* Of struct halite_overlay. Those that have been removed some time ago are forgotten. */
GPtrArray *halite_overlays_list(const char *root, struct halite_error *err);

/* Whether a file has been removed. Not if its directory is missing too, as on a file system that
 * is not mounted. */
bool halite_file_is_gone(const char *path);

#endif
