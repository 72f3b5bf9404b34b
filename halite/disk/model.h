/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A disk is a chain of layers. All strings are GLib's, and owned. */
#ifndef HALITE_DISK_MODEL_H
#define HALITE_DISK_MODEL_H

#include "halite/base/glib.h"

/* An image in a disk's chain. */
struct halite_layer {
    char *path, *format;
    char *stamp; /* Its size and time when it was last known to be right, or NULL. */
};

struct halite_disk {
    char *target; /* Such as "vda". */
    uint64_t capacity_bytes;
    char *digest;      /* Of what the guest reads, which no merge changes; or NULL. */
    GPtrArray *layers; /* Of struct halite_layer, from the top. Never empty. */
};

struct halite_disk *halite_disk_new(const char *target, uint64_t capacity_bytes);
void halite_disk_free(struct halite_disk *disk);
DEFINE_AUTO(halite_disk)

/* Beneath those that it has. */
void halite_disk_add_layer(struct halite_disk *disk, const char *path, const char *format,
                           const char *stamp);

#endif
