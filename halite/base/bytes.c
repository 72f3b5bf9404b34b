/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/base/bytes.h"

#include "halite/base/util.h"

void halite_put_bytes(struct halite_encoder *out, const void *bytes, size_t length)
{
    if (out->failed ||
        !halite_grow(&out->bytes, &out->capacity, out->length + length, 1, IGNORE_ERROR)) {
        out->failed = true;
    } else if (length) {
        memcpy(out->bytes + out->length, bytes, length);
        out->length += length;
    }
}

void halite_put_varint(struct halite_encoder *out, uint64_t value)
{
    uint8_t bytes[10];
    size_t length = 0;

    for (; value >= 0x80; value >>= 7) {
        bytes[length++] = (uint8_t)(value | 0x80);
    }
    bytes[length++] = (uint8_t)value;
    halite_put_bytes(out, bytes, length);
}

void halite_put_delta(struct halite_encoder *out, uint32_t *previous, uint32_t value)
{
    uint32_t delta = value - *previous;

    halite_put_varint(out, (uint32_t)(delta << 1) ^ (0 - (delta >> 31)));
    *previous = value;
}

void halite_put_counted(struct halite_encoder *out, const void *bytes, size_t length)
{
    halite_put_varint(out, length);
    halite_put_bytes(out, bytes, length);
}

const uint8_t *halite_get_bytes(struct halite_decoder *in, size_t length)
{
    const uint8_t *bytes = in->at;

    if (in->failed || length > in->left) {
        in->failed = true;
        return NULL;
    }
    in->at += length;
    in->left -= length;
    return bytes;
}

uint64_t halite_get_varint(struct halite_decoder *in, uint64_t max)
{
    uint64_t value = 0;

    for (unsigned shift = 0; shift < 64; shift += 7) {
        const uint8_t *byte = halite_get_bytes(in, 1);

        if (!byte || (shift == 63 && *byte > 1)) {
            break;
        }
        value |= (uint64_t)(*byte & 0x7f) << shift;
        if (!(*byte & 0x80)) {
            if (value > max) {
                break;
            }
            return value;
        }
    }
    in->failed = true;
    return 0;
}

uint32_t halite_get_delta(struct halite_decoder *in, uint32_t *previous)
{
    uint32_t zigzag = (uint32_t)halite_get_varint(in, UINT32_MAX);

    *previous += (zigzag >> 1) ^ (0 - (zigzag & 1));
    return in->failed ? 0 : *previous;
}

size_t halite_get_count(struct halite_decoder *in, uint64_t max)
{
    return (size_t)halite_get_varint(in, MIN(max, in->left));
}
