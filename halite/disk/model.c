/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/disk/model.h"

static void layer_free(void *opaque)
{
    struct halite_layer *layer = opaque;

    g_free(layer->path);
    g_free(layer->format);
    g_free(layer->stamp);
    g_free(layer);
}

struct halite_disk *halite_disk_new(const char *target, uint64_t capacity_bytes)
{
    struct halite_disk disk = { .target = g_strdup(target),
                                .capacity_bytes = capacity_bytes,
                                .layers = g_ptr_array_new_with_free_func(layer_free) };

    return g_memdup2(&disk, sizeof(disk));
}

void halite_disk_free(struct halite_disk *disk)
{
    if (disk) {
        g_free(disk->target);
        g_free(disk->digest);
        g_ptr_array_unref(disk->layers);
        g_free(disk);
    }
}

void halite_disk_add_layer(struct halite_disk *disk, const char *path, const char *format,
                           const char *stamp)
{
    struct halite_layer layer = { g_strdup(path), g_strdup(format), g_strdup(stamp) };

    g_ptr_array_add(disk->layers, g_memdup2(&layer, sizeof(layer)));
}
