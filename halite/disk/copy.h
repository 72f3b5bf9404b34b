/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Copies the upper layers of a chain into one, at a cost that follows their data. */
#ifndef HALITE_DISK_COPY_H
#define HALITE_DISK_COPY_H

#include "halite/disk/nbd.h"

/*
 * `path` is an empty qcow2 overlay on what lies beneath the top `depth` of these struct
 * halite_layer. It gets every block of which those hold any part, zeros included, and then reads
 * the same with them beneath it as without.
 */
bool halite_disk_copy_top(const GPtrArray *layers, unsigned depth, const char *path,
                          struct halite_error *err);

#endif
