/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Encoding and decoding of little-endian integers and varints. Failure is sticky, so a run of
 * calls needs one check at its end.
 */
#ifndef HALITE_BYTES_H
#define HALITE_BYTES_H

#include <endian.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

static inline uint32_t load_le32(const uint8_t *at)
{
    uint32_t value;

    memcpy(&value, at, sizeof(value));
    return le32toh(value);
}

static inline uint64_t load_le64(const uint8_t *at)
{
    uint64_t value;

    memcpy(&value, at, sizeof(value));
    return le64toh(value);
}

static inline void store_le32(uint8_t *at, uint32_t value)
{
    value = htole32(value);
    memcpy(at, &value, sizeof(value));
}

static inline void store_le64(uint8_t *at, uint64_t value)
{
    value = htole64(value);
    memcpy(at, &value, sizeof(value));
}

/* All zeros is an empty encoder. The caller frees `bytes`. */
struct halite_encoder {
    uint8_t *bytes;
    size_t length;
    size_t capacity;
    bool failed; /* Out of memory. */
};

void halite_put_bytes(struct halite_encoder *out, const void *bytes, size_t length);
void halite_put_varint(struct halite_encoder *out, uint64_t value);
/* The difference from *previous, zigzag-coded; then updates *previous. */
void halite_put_delta(struct halite_encoder *out, uint32_t *previous, uint32_t value);
/* A varint length, then the bytes. */
void halite_put_counted(struct halite_encoder *out, const void *bytes, size_t length);

struct halite_decoder {
    const uint8_t *at;
    size_t left;
    bool failed; /* Past the end, or a value out of range. Every later result is 0 or NULL. */
};

const uint8_t *halite_get_bytes(struct halite_decoder *in, size_t length);
uint64_t halite_get_varint(struct halite_decoder *in, uint64_t max);
uint32_t halite_get_delta(struct halite_decoder *in, uint32_t *previous);
/* A count of items that take a byte or more each, so that it is bounded by the input too. */
size_t halite_get_count(struct halite_decoder *in, uint64_t max);

/* Whether all the input was used, and well formed. */
static inline bool halite_decoder_done(const struct halite_decoder *in)
{
    return !in->failed && !in->left;
}

#endif
