/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Makes the guest of a running clone a machine of its own. For any thread. */
#ifndef HALITE_OPS_CLONE_FINISH_H
#define HALITE_OPS_CLONE_FINISH_H

#include "halite/ops/clone/renew.h"
#include "halite/ops/clone/template.h"

/* The option that sets `allows_duplicates`. */
#define ALLOW_DUPLICATES "allow-duplicate-identity"

/* All are arrays of strings, which it owns. */
struct finish {
    GPtrArray *renewed, *failed; /* The names of steps. */
    GPtrArray *addresses;
    GPtrArray *notes; /* What is still the template's, and why. */
};

void finish_init(struct finish *finish);
void finish_clear(struct finish *finish);

/* These refuse a guest that is known to fail the steps, before it has run. */
bool finish_check_template(const struct clone_template *t, const struct clone_options *options,
                           struct halite_error *err);
bool finish_check_paused(xmlDoc *live, const struct clone_options *options,
                         struct halite_error *err);

/*
 * Returns when the guest is on its network. Fails with any step but the clock's; or, where
 * duplicates are allowed, only if the hook does or a NIC is lost.
 */
bool finish_clone(virDomain *domain, const struct clone_options *options, struct finish *finish,
                  struct halite_error *err);

#endif
