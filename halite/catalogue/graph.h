/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The layers that a catalogue's checkpoints and its domain need, as trees. */
#ifndef HALITE_CATALOGUE_GRAPH_H
#define HALITE_CATALOGUE_GRAPH_H

#include "halite/catalogue/entries.h"

struct node {
    struct halite_layer layer;    /* Its path and format. */
    struct node *backing;         /* Or NULL. */
    GPtrArray *overlays;          /* The nodes directly on it. */
    unsigned top_count;           /* How many checkpoints have it as a disk's top. */
    bool is_listed;               /* In any checkpoint's chain. */
    char *target;                 /* Set if it is the top of one of the domain's disks. */
    bool is_claimed, is_original; /* As in struct halite_claim. */
};

struct graph {
    GPtrArray *nodes; /* Each after its backing. */
    GHashTable *by_path, *by_identity;
};

struct graph *graph_build(const struct halite_catalogue *catalogue, const GPtrArray *domain_disks);
void graph_free(struct graph *graph);
DEFINE_AUTO(graph)

/* NULL if nothing needs that layer. */
struct node *graph_find(const struct graph *graph, const char *path);

/* Whether it is ours, between two others, and only there for the sake of the one on it. */
bool node_is_mergeable(const struct node *node);

#endif
