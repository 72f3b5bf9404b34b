/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Renames a checkpoint in the catalogue. Clones and other checkpoints know it by its id. */
#ifndef HALITE_OPS_CATALOGUE_RENAME_H
#define HALITE_OPS_CATALOGUE_RENAME_H

#include "halite/text/json.h"

struct rename_request {
    const char *uri;        /* Or NULL. */
    const char *checkpoint; /* DOMAIN@NAME. */
    const char *name;       /* It may start with the same DOMAIN@. */
    bool force;             /* Replaces the checkpoint that has the name. */
};

/* Returns what 'halite rename --json' prints. */
json_object *rename_checkpoint(const struct rename_request *request, struct halite_error *err);

#endif
