/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Deletes pushed checkpoints, and frees the space that no other one needs. */
#ifndef HALITE_OPS_TRANSFER_DELETE_H
#define HALITE_OPS_TRANSFER_DELETE_H

#include "halite/text/json.h"

struct delete_request {
    const char *uri, *key_file; /* Or NULL. */
    bool dry_run;
    const char *uuid, *host; /* Or NULL. A prune of a remote then leaves all others' alone. */
    const char *const *released_holds; /* Their names, for a prune of a remote; or NULL. */
    bool force;                        /* Accepts a checkpoint in the catalogue that has clones. */
};

/* Adds what the results for a remote and for a catalogue have in common. */
void delete_report(json_object *result, bool dry_run, const GPtrArray *names, uint64_t freed_bytes);

/*
 * Both set *result once the checkpoints are gone, even if freeing their space then fails. This one
 * takes URL/DOMAIN@NAME, up to a NULL, and checks all before it deletes any.
 */
bool remote_delete(const struct delete_request *request, char **urls, json_object **result,
                   struct halite_error *err);
/* Takes URL or URL/DOMAIN@PATTERN, and counts for halite_retention_expired(). Zeros keep all. */
bool remote_prune(const struct delete_request *request, const char *url, const uint32_t *keep,
                  json_object **result, struct halite_error *err);

#endif
