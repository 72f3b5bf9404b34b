/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Sends one checkpoint to a remote. */
#ifndef HALITE_OPS_TRANSFER_PUSH_H
#define HALITE_OPS_TRANSFER_PUSH_H

#include "halite/virt/connection.h"

struct push_request {
    const char *checkpoint; /* DOMAIN@NAME, or a file. */
    const char *url;
    const char *uri, *key_file, *name; /* Or NULL. The name is for a file. */
    bool force; /* Replace another checkpoint of that name, and send everything again. */
};

/* Nothing appears in the remote unless it is whole, and as it was taken. Returns what
 * halite-push(1) describes. */
json_object *push_checkpoint(const struct push_request *request, struct halite_error *err);

/* What the manifests that this host pushes have as their host. For g_free(). */
char *push_identify_host(virConnect *connection);

#endif
