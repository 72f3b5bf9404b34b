/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/catalogue/graph.h"

#include "halite/disk/layer-file.h"

struct node *graph_find(const struct graph *graph, const char *path)
{
    /* Each layer is in the chains of many checkpoints, and need not be looked at for each. */
    struct node *node = g_hash_table_lookup(graph->by_path, path);
    g_autofree char *key = node ? NULL : halite_layer_key(path);

    return node ?: g_hash_table_lookup(graph->by_identity, key);
}

static void node_free(void *opaque)
{
    struct node *node = opaque;

    g_free(node->layer.path);
    g_free(node->layer.format);
    g_free(node->target);
    g_ptr_array_unref(node->overlays);
    g_free(node);
}

static struct node *add_node(struct graph *graph, const struct halite_layer *layer,
                             struct node *backing)
{
    struct node *node = g_new0(struct node, 1);

    node->layer.path = g_strdup(layer->path);
    node->layer.format = g_strdup(layer->format);
    node->backing = backing;
    node->overlays = g_ptr_array_new();
    g_ptr_array_add(graph->nodes, node);
    g_hash_table_insert(graph->by_path, node->layer.path, node);
    g_hash_table_insert(graph->by_identity, halite_layer_key(layer->path), node);
    return node;
}

/* Returns its top. */
static struct node *add_chain(struct graph *graph, const struct halite_disk *disk, bool is_listed)
{
    struct node *below = NULL;

    for (guint i = disk->layers->len; i > 0; i--) {
        const struct halite_layer *layer = disk->layers->pdata[i - 1];
        struct node *node = graph_find(graph, layer->path) ?: add_node(graph, layer, below);

        if (below && !g_ptr_array_find(below->overlays, node, NULL)) {
            g_ptr_array_add(below->overlays, node);
        }
        node->is_listed |= is_listed;
        below = node;
    }
    return below;
}

struct graph *graph_build(const struct halite_catalogue *catalogue, const GPtrArray *domain_disks)
{
    g_autoptr(GPtrArray) disks = halite_catalogue_disks(catalogue);
    struct graph *graph = g_new(struct graph, 1);

    graph->nodes = g_ptr_array_new_with_free_func(node_free);
    graph->by_path = g_hash_table_new(g_str_hash, g_str_equal);
    graph->by_identity = string_set_new();
    FOR_EACH (const struct halite_disk, disk, disks) {
        add_chain(graph, disk, true)->top_count++;
    }
    FOR_EACH (const struct halite_disk, disk, domain_disks) {
        struct node *top = add_chain(graph, disk, false);

        if (top && !top->target) {
            top->target = g_strdup(disk->target);
        }
    }
    FOR_EACH (const struct halite_claim, claim, catalogue->claims) {
        struct node *node = graph_find(graph, claim->path);

        if (node && g_str_equal(node->layer.path, claim->path)) {
            node->is_claimed = true;
            node->is_original = claim->is_original;
        }
    }
    return graph;
}

void graph_free(struct graph *graph)
{
    if (graph) {
        g_hash_table_unref(graph->by_path);
        g_hash_table_unref(graph->by_identity);
        g_ptr_array_unref(graph->nodes);
        g_free(graph);
    }
}

bool node_is_mergeable(const struct node *node)
{
    const struct node *overlay = node->overlays->len == 1 ? node->overlays->pdata[0] : NULL;

    return node->is_claimed && !node->is_original && !node->top_count && !node->target &&
           node->backing && overlay && overlay->backing == node && overlay->is_claimed &&
           !overlay->is_original;
}
