/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Key files, and which key a remote's checkpoints have. All have the same, or none, so that a wrong
 * or forgotten --key-file is an error and not a second set of checkpoints. Here `remote` is the
 * plain one, and a NULL `key` is none.
 */
#ifndef HALITE_TRANSFER_KEYS_H
#define HALITE_TRANSFER_KEYS_H

#include "halite/store/transfer/encryption.h"

#define HALITE_KEYS_FOLDER "keys"

/* Takes 64 hexadecimal digits, or 32 bytes that are not text. The file may be a pipe. */
bool halite_key_read(const char *path, struct halite_key *key, struct halite_error *err);

/* Fails if the remote's checkpoints were not pushed with this key. */
bool halite_key_check(struct halite_remote *remote, const struct halite_key *key,
                      struct halite_error *err);

/* Notes that the remote has checkpoints of this key, or that it has no more. Hold a lock. */
bool halite_key_note(struct halite_remote *remote, const struct halite_key *key, bool is_in_use,
                     struct halite_error *err);

#endif
