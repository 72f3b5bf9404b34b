/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Imports a checkpoint file into its domain's catalogue. */
#ifndef HALITE_OPS_CHECKPOINT_ADOPT_H
#define HALITE_OPS_CHECKPOINT_ADOPT_H

#include "halite/text/json.h"

/* Any pointer but `file` may be NULL. */
struct adopt_request {
    const char *uri, *file, *name, *description;
    bool move; /* Removes the file, and gives its disks to the catalogue. */
    bool trust_disks;
};

/* Returns what 'halite adopt --json' prints. */
json_object *checkpoint_adopt(const struct adopt_request *request, struct halite_error *err);

#endif
