/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Key files, and which key a remote's checkpoints have. All have the same, or none, so that a wrong
 * or forgotten --key-file is an error and not a second set of checkpoints. Here `remote` is the
 * plain one, and a NULL `key` is none.
 */
#ifndef HALITE_REMOTE_KEYS_H
#define HALITE_REMOTE_KEYS_H

#include "halite/remote/encryption.h"

#define HALITE_KEYS_FOLDER "keys"

/* Takes 64 hexadecimal digits, or 32 bytes. The file may be a pipe. */
bool halite_key_read(const char *path, struct halite_key *key, struct halite_error *err);

/* Fails if the remote's checkpoints have another key; or if a push would start to use a password.
 */
bool halite_key_check(struct halite_remote *remote, const struct halite_key *key, bool pushes,
                      struct halite_error *err);
bool halite_key_fail_password(struct halite_error *err);

/* Whether the remote says that it has checkpoints of this key. */
bool halite_key_is_recorded(struct halite_remote *remote, const struct halite_key *key);

/* Notes that the remote has checkpoints of this key, or that it has no more. Hold a lock. */
bool halite_key_record(struct halite_remote *remote, const struct halite_key *key, bool is_in_use,
                       struct halite_error *err);

#endif
