/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Tells whether a frozen disk has been written. A file's stamp is "SIZE:MTIME". A block device has
 * no such time, so its stamp is "device:BOOT/SEQUENCE:SECTORS": the kernel's count of what was
 * written to it, which starts again whenever the device is set up. Older checkpoints have "device".
 * That of an image with an external data file goes on with "+" and the stamp of that file.
 */
#ifndef HALITE_DISK_STAMP_H
#define HALITE_DISK_STAMP_H

#include "halite/disk/model.h"

/* NULL, with errno set, if the path cannot be reached. */
char *stamp_of(const char *path);

/* Whether a write would change it, which on some devices none does. */
bool stamp_shows_writes(const char *stamp);

enum stamp_match {
    STAMP_IGNORED,
    /* Allows for the fraction of a second that tar drops, and for a data file without a stamp. */
    STAMP_LENIENT,
    STAMP_EXACT,
};

/* Fails unless the layer's files are there, and are known to be as they were when stamped. */
bool stamp_check(const struct halite_layer *layer, enum stamp_match match,
                 struct halite_error *err);

#endif
