/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Sends the checkpoints of a domain that a remote lacks. */
#ifndef HALITE_OPS_TRANSFER_PUSH_DOMAIN_H
#define HALITE_OPS_TRANSFER_PUSH_DOMAIN_H

#include "halite/ops/transfer/push.h"

/* Whether what 'halite push' is given is a domain, rather than a checkpoint or a file. */
bool push_names_domain(const struct push_request *request);

/* Of the checkpoints whose names match `pattern`, those that these rules would keep there. */
struct push_selection {
    const char *pattern;
    const uint32_t *keep; /* As for halite_retention_expired(). Zeros keep all. */

    /* A result: the rules prefer one there that is dated later than the newest here. That is sent
     * all the same. */
    bool is_newest_expired;
};

/*
 * request->checkpoint is the domain, and `selection` is NULL for all its checkpoints. They go
 * oldest first, and one that is at fault does not stop the others. Once the remote has been listed,
 * it sets *result, as halite-push(1) describes, even if it then fails.
 */
bool push_domain(const struct push_request *request, struct push_selection *selection,
                 json_object **result, struct halite_error *err);

#endif
