/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A digest of what a guest reads from a disk, so no copy, conversion or merge of its layers changes
 * it. It is a sum with one term for each 64 KiB block, which lets that of an overlay be had from
 * that of its backing image by exchanging the terms of the blocks that the overlay holds. It finds
 * accidents, and not forgeries. docs/internals/disk-checks.md specifies it.
 */
#ifndef HALITE_DISK_DIGEST_H
#define HALITE_DISK_DIGEST_H

#include "halite/disk/nbd.h"

struct halite_digest {
    uint64_t disk_bytes;
    unsigned __int128 sum;
};

/*
 * So that a disk can be checked a part at a time, it is striped over 32 parts, each with
 * the sum of its own terms. A set of parts is a mask.
 */
#define HALITE_STRIPE_BYTES (4 * MIB)
#define HALITE_PART_COUNT 32u
#define HALITE_ALL_PARTS UINT32_MAX

struct halite_sums {
    uint64_t disk_bytes;
    unsigned __int128 parts[HALITE_PART_COUNT];
};

/* The terms of whole blocks, which start at `offset`. */
unsigned __int128 halite_digest_terms(const uint8_t *bytes, size_t length, uint64_t offset);

/* The caller frees the text with g_free(). */
char *halite_digest_format(const struct halite_digest *digest);
bool halite_digest_parse(const char *text, struct halite_digest *digest);

/* The digest that they add up to, as text. */
char *halite_sums_format(const struct halite_sums *sums);

/* Reads these parts of a chain of struct halite_layer. The others come out as 0. */
bool halite_sums_read(const GPtrArray *layers, uint32_t parts, struct halite_sums *sums,
                      struct halite_error *err);

/* Turns those of the chain beneath the top `depth` layers into those of the whole chain. */
bool halite_sums_advance(const GPtrArray *layers, unsigned depth, struct halite_sums *sums,
                         struct halite_error *err);

/*
 * The digest of a chain of struct halite_layer, as text. If `known` is that of the chain beneath
 * the top `depth` layers, only the blocks in those are read. With NULL, all data is.
 */
char *halite_digest_of(const GPtrArray *layers, unsigned depth, const char *known,
                       struct halite_error *err);

#endif
