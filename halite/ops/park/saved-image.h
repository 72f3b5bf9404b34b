/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A parked guest's managed save. libvirt boots the domain afresh if that is missing or incomplete,
 * and removes it once a lazy restore has begun. So damage has to be found before the start.
 */
#ifndef HALITE_OPS_PARK_SAVED_IMAGE_H
#define HALITE_OPS_PARK_SAVED_IMAGE_H

#include "halite/base/glib.h"

/* Changes whenever the file is written or replaced. NULL, with errno set, if it is out of reach. */
char *saved_image_stamp(const char *path);

/* What waking the guest takes. */
struct saved_image_needs {
    uint64_t memory_bytes;   /* Of the host's, roughly. */
    uint64_t template_bytes; /* More for a clone, unless its template is in memory already. */
};

/*
 * Checks its header and index. If it no longer has `stamp`, that of when it was known to be whole,
 * all of it is read. `needs` may be NULL.
 */
bool saved_image_check(const char *path, const char *stamp, struct saved_image_needs *needs,
                       struct halite_error *err);

/* Gives it a second name, under which it outlasts libvirt's removal; and takes that away. */
void saved_image_keep(const char *path);
void saved_image_let_go(const char *path);
char *saved_image_kept_path(const char *path);
/* Turns that into a name that nothing removes. Returns it, or NULL. */
char *saved_image_set_aside(const char *path);

#endif
