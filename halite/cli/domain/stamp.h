/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Tells whether a frozen disk has been written. A file's stamp is "SIZE:MTIME". A block device has
 * no such time, so its stamp is "device:BOOT/SEQUENCE:SECTORS": the kernel's count of what was
 * written to it, which starts again whenever the device is set up. Older checkpoints have "device".
 */
#ifndef HALITE_DOMAIN_STAMP_H
#define HALITE_DOMAIN_STAMP_H

#include "halite/cli/domain/virt.h"

/* NULL, with errno set, if the path cannot be reached. */
char *stamp_of(const char *path);

/* Whether a write would change it. */
bool stamp_is_telling(const char *stamp);

/* Whether the file differs from its stamp only by the fraction of a second that tar drops. */
bool stamp_is_rounded(const char *path, const char *stamp);

/* Fails unless the disk is there and, if not trusted, is known to be as it was when stamped. */
bool stamp_check(const char *path, const char *stamp, bool trusted, struct halite_error *err);

#endif
