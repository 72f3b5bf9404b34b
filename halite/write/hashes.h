/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A hash of each page of an image, by which the next save tells what has not changed. It is
 * UMAC-128 (RFC 4418) under a random key that no guest sees, so a guest cannot aim for a collision.
 */
#ifndef HALITE_HASHES_H
#define HALITE_HASHES_H

#include "halite/format/record.h"

struct halite_hash {
    uint8_t bytes[16];
};

struct halite_hash_key {
    uint8_t bytes[16];
};

struct halite_hashes {
    struct halite_id image;
    struct halite_hash_key key;
    struct halite_hash *items; /* For the pages that are not zero, ascending. */
    uint32_t count;
};

void halite_hashes_clear(struct halite_hashes *hashes);
#define HALITE_AUTO_HASHES __attribute__((cleanup(halite_hashes_clear))) struct halite_hashes

bool halite_hash_key_new(struct halite_hash_key *key, struct halite_error *err);

/* May be shared between threads. Release it with free(). */
struct halite_hasher;
struct halite_hasher *halite_hasher_new(const struct halite_hash_key *key,
                                        struct halite_error *err);
struct halite_hash halite_hasher_run(const struct halite_hasher *hasher, const uint8_t *page);

/* Whether the file holds the undamaged hashes of that image. Clear them either way. */
bool halite_hashes_read(int fd, const uint8_t image_id[static HALITE_IMAGE_ID_BYTES],
                        struct halite_hashes *hashes);
/* Replaces what the file holds. */
bool halite_hashes_write(int fd, const struct halite_hashes *hashes, struct halite_error *err);

#endif
