/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Finds out whether saves and restores will work and be lazy and, if not, what to do. */
#ifndef HALITE_OPS_DOMAIN_DOCTOR_H
#define HALITE_OPS_DOMAIN_DOCTOR_H

#include "halite/ops/domain/findings.h"

/* `name` is a domain, or NULL for the host alone. *harm gets the enum harm of all findings. */
json_object *doctor_run(const char *uri, const char *name, unsigned *harm,
                        struct halite_error *err);

#endif
