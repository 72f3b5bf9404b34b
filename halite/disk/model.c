/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/disk/model.h"

static void layer_free(void *opaque)
{
    struct halite_layer *layer = opaque;

    g_free(layer->path);
    g_free(layer->format);
    g_free(layer->stamp);
    g_free(layer->protocol);
    g_free(layer);
}

GPtrArray *halite_chain_new(void)
{
    return g_ptr_array_new_with_free_func(layer_free);
}

struct halite_layer *halite_chain_add(GPtrArray *chain, const char *path, const char *format)
{
    struct halite_layer *layer = g_new0(struct halite_layer, 1);

    layer->path = g_strdup(path);
    layer->format = g_strdup(format);
    g_ptr_array_add(chain, layer);
    return layer;
}

const char *halite_chain_path(const GPtrArray *chain, guint index)
{
    return index < chain->len ? ((struct halite_layer *)chain->pdata[index])->path : NULL;
}

struct halite_disk *halite_disk_new(const char *target, uint64_t capacity_bytes)
{
    struct halite_disk disk = { g_strdup(target), capacity_bytes, .layers = halite_chain_new() };

    return g_memdup2(&disk, sizeof(disk));
}

void halite_disk_free(struct halite_disk *disk)
{
    if (disk) {
        g_free(disk->restore_overlay);
        g_free(disk->live_overlay);
        g_free(disk->target);
        g_free(disk->digest);
        g_ptr_array_unref(disk->layers);
        g_free(disk);
    }
}

void halite_disk_add_layer(struct halite_disk *disk, const char *path, const char *format,
                           const char *stamp)
{
    halite_chain_add(disk->layers, path, format)->stamp = g_strdup(stamp);
}

GPtrArray *halite_disks_new(void)
{
    return g_ptr_array_new_with_free_func((GDestroyNotify)halite_disk_free);
}

struct halite_disk *halite_disks_add_copy(GPtrArray *disks, const struct halite_disk *disk)
{
    struct halite_disk *copy = halite_disk_new(disk->target, disk->capacity_bytes);

    copy->digest = g_strdup(disk->digest);
    FOR_EACH (const struct halite_layer, layer, disk->layers) {
        halite_disk_add_layer(copy, layer->path, layer->format, layer->stamp);
    }
    g_ptr_array_add(disks, copy);
    return copy;
}
