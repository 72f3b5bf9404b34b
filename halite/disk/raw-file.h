/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Writes disks into raw files, in which zeros take no space. */
#ifndef HALITE_DISK_RAW_FILE_H
#define HALITE_DISK_RAW_FILE_H

#include "halite/disk/digest.h"

/* For a file that has zeros there, or else these very bytes. */
bool halite_raw_write(int fd, const uint8_t *bytes, size_t length, uint64_t offset,
                      struct halite_error *err);

/* Copies a chain of struct halite_layer into an empty file, and gives the digest of what it read.
 */
bool halite_raw_export(const GPtrArray *layers, int fd, struct halite_digest *digest,
                       struct halite_error *err);

#endif
