/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Deletes pushed checkpoints, and frees the space that no other one needs. */
#ifndef HALITE_OPS_TRANSFER_DELETE_H
#define HALITE_OPS_TRANSFER_DELETE_H

#include "halite/base/glib.h"

struct remote_delete_request {
    const char *key_file; /* Or NULL. */
    bool dry_run;
};

struct remote_delete_result {
    char *url;
    GPtrArray *deleted; /* Each is DOMAIN@NAME. */
    uint64_t freed_bytes;
};

void remote_delete_result_free(struct remote_delete_result *result);
DEFINE_AUTO(remote_delete_result)

/*
 * Both set *result once the checkpoints are gone, even if freeing their space then fails. This one
 * takes URL/DOMAIN@NAME, up to a NULL, and checks all before it deletes any.
 */
bool remote_delete(const struct remote_delete_request *request, char **urls,
                   struct remote_delete_result **result, struct halite_error *err);
/* Takes URL or URL/DOMAIN@PATTERN, and counts for halite_retention_expired(). Zeros keep all. */
bool remote_prune(const struct remote_delete_request *request, const char *url,
                  const uint32_t *keep, struct remote_delete_result **result,
                  struct halite_error *err);

#endif
