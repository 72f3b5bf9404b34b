/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The space that checkpoints take. */
#ifndef HALITE_OPS_HISTORY_SPACE_H
#define HALITE_OPS_HISTORY_SPACE_H

#include "halite/catalogue/graph.h"
#include "halite/catalogue/memory.h"
#include "halite/ops/merge/external-users.h"

/* Its memory's file, and the overlays that it froze. */
uint64_t space_of_checkpoint(const struct history *h, const struct halite_checkpoint *checkpoint);

/* About what deleting it alone would free. `external_users` may be NULL. */
uint64_t space_freed_by(const struct memory_files *memory, const struct graph *graph,
                        const struct external_users *external_users,
                        const struct halite_checkpoint *checkpoint);

/* All memory files, and every layer that the catalogue may change. */
uint64_t space_of_catalogue(const struct halite_catalogue *catalogue);

#endif
