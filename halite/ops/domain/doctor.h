/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Finds out whether saves and restores will work and be lazy and, if not, what to do. */
#ifndef HALITE_OPS_DOMAIN_DOCTOR_H
#define HALITE_OPS_DOMAIN_DOCTOR_H

#include "halite/text/json.h"

enum harm {
    FINE = 0,
    WARNING = 1,
    /* What a finding keeps from being lazy. */
    RESTORES = 2,
    SAVES = 4,
    BOTH = RESTORES | SAVES,
    /* What it keeps from working at all. */
    CHECKPOINTS_FAIL = 8,
    SAVES_FAIL = 16,
    RESTORES_FAIL = 32, /* Some, for want of a file. */
    NO_CHECKPOINTS = CHECKPOINTS_FAIL | SAVES,
    NO_SAVES = SAVES_FAIL | NO_CHECKPOINTS | RESTORES
};

/* `name` is a domain, or NULL for the host alone. *harm gets the enum harm of all findings. */
json_object *doctor_run(const char *uri, const char *name, unsigned *harm,
                        struct halite_error *err);

#endif
