/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Temporary files, for guest memory that cannot be read in place and is too large to hold. */
#ifndef HALITE_SPOOL_H
#define HALITE_SPOOL_H

#include "halite/base/io.h"

/* A file without a name in $TMPDIR, or else in /var/tmp; or -1. */
int halite_spool_new(struct halite_error *err);

bool halite_spool_write(int fd, const void *bytes, size_t length, uint64_t offset,
                        struct halite_error *err);
bool halite_spool_resize(int fd, uint64_t length, struct halite_error *err);

#endif
