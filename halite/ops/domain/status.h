/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The saves and restores of running domains, and the domains that a restore has stopped. */
#ifndef HALITE_OPS_DOMAIN_STATUS_H
#define HALITE_OPS_DOMAIN_STATUS_H

#include "halite/text/json.h"

/*
 * Returns "domains" and, if there are any, "parked", "disks" and "stopped". Without `names`, which
 * end with NULL, it is all that run with Halite. With `waits`, once their saves and restores are
 * over.
 */
json_object *status_query(const char *uri, char **names, bool waits, struct halite_error *err);

/* Adds "histories": how old the last checkpoint and push of those domains are, or of any domain. */
bool status_add_histories(json_object *status, const char *uri, char **names,
                          struct halite_error *err);

/*
 * Fails for the first domain whose restore has failed or lost a block, or keeps it waiting, or that
 * is parked and cannot be woken.
 */
bool status_check(json_object *status, struct halite_error *err);

#endif
