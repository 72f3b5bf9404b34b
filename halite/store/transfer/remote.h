/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Picks the kind of remote that a URL names. */
#ifndef HALITE_TRANSFER_REMOTE_H
#define HALITE_TRANSFER_REMOTE_H

#include "halite/store/transfer/remote-kind.h"

/* Takes a directory's path, or a file:// URL. With `creates`, the place need not exist yet. */
struct halite_remote *halite_remote_open(const char *url, bool creates, struct halite_error *err);
void halite_remote_free(struct halite_remote *remote);
DEFINE_AUTO(halite_remote)

bool halite_remote_put_bytes(struct halite_remote *remote, const char *key, const void *bytes,
                             size_t length, struct halite_error *err);

#endif
