/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/merge/space.h"

static const char *top_of(const struct halite_checkpoint *checkpoint, guint index)
{
    const struct halite_disk *disk = checkpoint->disks->pdata[index];

    return ((struct halite_layer *)disk->layers->pdata[0])->path;
}

uint64_t space_of_checkpoint(const struct history *h, const struct halite_checkpoint *checkpoint)
{
    g_autofree char *memory = halite_memory_path(h->catalogue, checkpoint->memory);
    uint64_t bytes = checkpoint->memory ? halite_layer_size_bytes(memory) : 0;

    for (guint i = 0; i < checkpoint->disks->len; i++) {
        const struct halite_claim *claim =
            halite_catalogue_claim_of(h->catalogue, top_of(checkpoint, i));

        bytes += claim && !claim->is_original ? halite_layer_size_bytes(claim->path) : 0;
    }
    return bytes;
}

static bool can_change(const struct node *node, const struct external_users *external_users)
{
    return node->is_claimed && !node->target &&
           !(external_users && external_users_reason(external_users, node->path));
}

static uint64_t freed_by_layer(const struct node *node, const struct external_users *external_users)
{
    if (!can_change(node, external_users) || node->top_count > 1 || node->overlays->len > 1) {
        return 0;
    }
    const struct node *overlay = node->overlays->len ? node->overlays->pdata[0] : NULL;

    if (!overlay) {
        return node->is_original ? 0 : halite_layer_size_bytes(node->path);
    }
    /* The first disk takes in the layer above only when that is the guest's; a pulled one never. */
    return (node->is_original ? !overlay->target : !node->backing)
               ? 0
               : halite_layer_hidden_bytes(node->path, overlay->path);
}

uint64_t space_freed_by(const struct memory_files *memory, const struct graph *graph,
                        const struct external_users *external_users,
                        const struct halite_checkpoint *checkpoint)
{
    uint64_t bytes = memory_freed_bytes(memory, checkpoint);

    for (guint i = 0; i < checkpoint->disks->len; i++) {
        bytes += freed_by_layer(graph_find(graph, top_of(checkpoint, i)), external_users);
    }
    return bytes;
}

uint64_t space_of_catalogue(const struct halite_catalogue *catalogue)
{
    g_autofree char *memory = halite_memory_path(catalogue, NULL);
    g_autoptr(GDir) directory = g_dir_open(memory, 0, NULL);
    uint64_t bytes = 0;

    for (const char *name; directory && (name = g_dir_read_name(directory));) {
        g_autofree char *path = halite_memory_path(catalogue, name);

        bytes += halite_layer_size_bytes(path);
    }
    for (guint i = 0; i < catalogue->claims->len; i++) {
        const struct halite_claim *claim = catalogue->claims->pdata[i];

        bytes += claim->is_original ? 0 : halite_layer_size_bytes(claim->path);
    }
    return bytes;
}
