/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What a push does in a remote before and after it sends a checkpoint's parts. */
#ifndef HALITE_REMOTE_PUSH_H
#define HALITE_REMOTE_PUSH_H

#include "halite/remote/encryption.h"
#include "halite/remote/manifest.h"

/*
 * Checks the key, which may be NULL, and that the name is free; marks the place as a remote; and
 * holds off sweeps until it is freed. It gives the manifest its host: this one, unless the remote
 * has that checkpoint already. The arguments are borrowed.
 */
struct halite_push *halite_push_begin(struct halite_transfer *transfer,
                                      const struct halite_key *key,
                                      struct halite_manifest *manifest, const char *host,
                                      struct halite_error *err);

/* The manifests that the remote has of that domain. */
const GPtrArray *halite_push_earlier(const struct halite_push *push);

/*
 * Makes the checkpoint appear, so all its parts must have been sent. Another of that name is
 * replaced only if the transfer resends.
 */
bool halite_push_commit(struct halite_push *push, struct halite_error *err);

void halite_push_free(struct halite_push *push);
DEFINE_AUTO(halite_push)

#endif
