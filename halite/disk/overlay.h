/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Names, makes and fills the qcow2 overlays that Halite puts on disks. */
#ifndef HALITE_DISK_OVERLAY_H
#define HALITE_DISK_OVERLAY_H

#include "halite/disk/model.h"

/* In the name of each. */
#define OVERLAY_MARK ".halite-"

/* A path in `directory` that nothing has, for an overlay on `path`. */
char *disk_overlay_name(const char *path, const char *directory);
bool disk_has_overlay_name(const char *path);
/* Names the live overlays: in `chosen` if that is set, else beside the disks that are files. */
void disks_name_overlays(GPtrArray *disks, const char *chosen, const char *for_devices);

/* Makes an empty overlay. */
bool disk_make_overlay(const struct halite_disk *disk, const char *path, struct halite_error *err);
/* Makes the live overlays. */
bool disks_make_overlays(const GPtrArray *disks, struct halite_error *err);

/* Makes the live overlays of many copies of the same disks, on any threads. */
struct overlay_maker *overlay_maker_new(void);
bool overlay_maker_run(struct overlay_maker *maker, const GPtrArray *disks,
                       struct halite_error *err);
void overlay_maker_free(struct overlay_maker *maker);

/*
 * Copies the upper layers of a chain into one, at a cost that follows their data.
 * `path` is an empty qcow2 overlay on what lies beneath the top `depth` of these struct
 * halite_layer. It gets every block of which those hold any part, zeros included, and then reads
 * the same with them beneath it as without.
 */
bool halite_disk_copy_top(const GPtrArray *layers, unsigned depth, const char *path,
                          struct halite_error *err);

#endif
