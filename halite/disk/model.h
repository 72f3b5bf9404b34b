/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A disk is a chain of layers, and a layer is its files: an image, and the external data file that
 * the image's header may name. All strings are GLib's, and owned.
 */
#ifndef HALITE_DISK_MODEL_H
#define HALITE_DISK_MODEL_H

#include "halite/base/glib.h"

/* Any string may be NULL, but a layer of a checkpoint has a path and a format. */
struct halite_layer {
    char *path; /* Of a local file or device. */
    char *format;
    char *stamp;    /* Its size and time when it was last known to be right. */
    char *protocol; /* Of an image on the network, such as "rbd". */
    bool is_unread; /* It may have backing images, but we may not read it. */
};

/* A chain is an array of struct halite_layer, from the top. */
GPtrArray *halite_chain_new(void);
/* Adds a layer at the bottom. */
struct halite_layer *halite_chain_add(GPtrArray *chain, const char *path, const char *format);
/* NULL past its end. */
const char *halite_chain_path(const GPtrArray *chain, guint index);

struct halite_disk {
    char *target; /* Such as "vda". */
    uint64_t capacity_bytes;
    char *digest;      /* Of what the guest reads, which no merge changes; or NULL. */
    GPtrArray *layers; /* Its chain. Never empty. */

    /* The overlays that a job is putting on it, for the guest and for virsh restore; or NULL. */
    char *live_overlay, *restore_overlay;
};

struct halite_disk *halite_disk_new(const char *target, uint64_t capacity_bytes);
void halite_disk_free(struct halite_disk *disk);
DEFINE_AUTO(halite_disk)

void halite_disk_add_layer(struct halite_disk *disk, const char *path, const char *format,
                           const char *stamp);

static inline struct halite_layer *halite_disk_top(const struct halite_disk *disk)
{
    return disk->layers->pdata[0];
}

/* An empty array of struct halite_disk, which owns its elements. */
GPtrArray *halite_disks_new(void);
/* Appends and returns a copy of a disk, without its overlays. */
struct halite_disk *halite_disks_add_copy(GPtrArray *disks, const struct halite_disk *disk);

#endif
