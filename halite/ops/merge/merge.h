/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The steps that change a chain. After each, and at every moment of it, each layer that anything
 * needs reads as it did before. None of them checks that no external user needs what it changes.
 */
#ifndef HALITE_OPS_MERGE_MERGE_H
#define HALITE_OPS_MERGE_MERGE_H

#include "halite/catalogue/graph.h"
#include "halite/ops/history/history.h"

/* Of the catalogue, and of the domain's writable disks. */
struct graph *history_graph(const struct history *h);

typedef bool merge_fn(struct history *h, const struct node *node, const struct node *base,
                      struct halite_error *err);

/* Puts `node` directly on `base`, by giving it the data of the layers between. */
merge_fn merge_up;
bool merge_up_has_room(const struct history *h, const struct node *node, const struct node *base,
                       struct halite_error *err);

/* Commits the guest's layer, and those between, to `base`, and moves the domain onto that. */
merge_fn merge_down;
bool merge_down_is_allowed(const struct history *h);

/* Makes a running guest let go of frozen layers that merge_up() has replaced. Ignores `base`. */
merge_fn merge_reopen;

#endif
