/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A remote within another, in which everything is encrypted. docs/internals/remotes.md has the
 * format. */
#ifndef HALITE_REMOTE_ENCRYPTION_H
#define HALITE_REMOTE_ENCRYPTION_H

#include "halite/remote/storage/remote-kind.h"

struct halite_key {
    uint8_t bytes[32];
    bool is_password; /* Its file is text of just that length. */
};

/* It tells keys apart, and nothing else of them. For g_free(). */
char *halite_key_id(const struct halite_key *key);

/* `outer` is borrowed. */
struct halite_remote *halite_encrypted_open(struct halite_remote *outer,
                                            const struct halite_key *key, struct halite_error *err);

#endif
