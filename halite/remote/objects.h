/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What a remote keeps under the SHA-256 of its content: sent only if missing, checked when fetched.
 */
#ifndef HALITE_REMOTE_OBJECTS_H
#define HALITE_REMOTE_OBJECTS_H

#include <stdatomic.h>

#include "halite/disk/nbd.h"
#include "halite/job/progress.h"
#include "halite/remote/journal.h"
#include "halite/remote/reuse.h"

#define HALITE_OBJECTS "objects"
#define HALITE_CHUNKS "chunks"
#define HALITE_HASHED_NAME "([0-9a-f]{2})/\\1[0-9a-f]{62}" /* In those folders. */
#define HALITE_CHUNK_BYTES (4 * MIB)

struct halite_object {
    uint8_t hash[HALITE_HASH_BYTES];
    uint64_t bytes;
};

/* One push or pull. */
struct halite_transfer {
    struct halite_remote *remote;
    bool resends;                               /* Even what the remote has. */
    _Atomic uint64_t sent_bytes, fetched_bytes; /* Counts; they publish nothing. */
    atomic_bool is_abandoned;                   /* Every step fails from then on. */
    bool notes_damage;                          /* In the remote, for later pushes. */

    /* Only while it sends. */
    struct halite_reuse *reuse;
    struct halite_journal *journal;

    struct halite_share *share; /* Only while it verifies. */
};

/* As progress_step(), and fails once the transfer is abandoned. */
bool halite_transfer_step(struct halite_transfer *transfer, const char *stage, uint64_t done_bytes,
                          uint64_t total_bytes, struct halite_error *err);

/* Of an object or a chunk, for g_free(). */
char *halite_key_of(const struct halite_transfer *transfer, const char *folder,
                    const uint8_t *hash);

void halite_hash(const void *bytes, size_t length, uint8_t hash[HALITE_HASH_BYTES]);
bool halite_hash_matches(const void *bytes, size_t length, const uint8_t hash[HALITE_HASH_BYTES]);
/* In lower-case hex, for g_free(). */
char *halite_hash_format(const uint8_t hash[HALITE_HASH_BYTES]);
bool halite_hash_parse(const char *text, uint8_t hash[HALITE_HASH_BYTES]);

bool halite_object_equal(const struct halite_object *a, const struct halite_object *b);

/* Objects are stored as they are, so that they can be read by range. To be there is to be fit for
 * reuse. */
bool halite_object_is_there(struct halite_transfer *transfer, const struct halite_object *object);
bool halite_object_send(struct halite_transfer *transfer, const void *bytes, size_t length,
                        struct halite_object *object, struct halite_error *err);
/* From `offset` to the end of a file that nothing is writing. */
bool halite_object_send_file(struct halite_transfer *transfer, int fd, uint64_t offset,
                             struct halite_object *object, struct halite_error *err);
/* The bytes and a NUL, for g_free(). */
char *halite_object_fetch(struct halite_transfer *transfer, const struct halite_object *object,
                          uint64_t max_bytes, struct halite_error *err);
/* Writes it at the position of `fd`, unless that is -1. After a failure, that is not to be trusted.
 */
bool halite_object_fetch_file(struct halite_transfer *transfer, const struct halite_object *object,
                              int fd, struct halite_error *err);
/* Nothing checks these bytes. */
bool halite_object_fetch_range(struct halite_transfer *transfer, const struct halite_object *object,
                               void *buffer, size_t length, uint64_t offset,
                               struct halite_error *err);
bool halite_object_fail_damaged(const struct halite_transfer *transfer,
                                const struct halite_object *object, struct halite_error *err);

/* Chunks have HALITE_CHUNK_BYTES, and are stored compressed. Any thread may call these. */
bool halite_chunk_is_there(struct halite_transfer *transfer, const uint8_t *hash);
bool halite_chunk_send(struct halite_transfer *transfer, const uint8_t *chunk,
                       uint8_t hash[HALITE_HASH_BYTES], struct halite_error *err);
bool halite_chunk_fetch(struct halite_transfer *transfer, const uint8_t *hash, uint8_t *chunk,
                        struct halite_error *err);
/* Whether the value is the chunk that belongs under that key. */
bool halite_chunk_fits_key(struct halite_transfer *transfer, const char *key);

#endif
