/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Compression of single units. */
#ifndef HALITE_CODEC_H
#define HALITE_CODEC_H

#include <stddef.h>

#include "halite/base/error.h"

/* All but AUTO are stored in images. */
enum halite_codec {
    HALITE_COMPRESS_NONE,
    HALITE_COMPRESS_LZ4,
    HALITE_COMPRESS_ZLIB,
    HALITE_COMPRESS_ZSTD,
    HALITE_COMPRESS_AUTO,
};

const char *halite_codec_name(enum halite_codec codec);
unsigned halite_codec_max_level(enum halite_codec codec);

/* Working state for all codecs, for one thread at a time. */
struct halite_coder;
struct halite_coder *halite_coder_new(struct halite_error *err);
void halite_coder_free(struct halite_coder *coder);

/*
 * Compresses into `out`, which has room for `length` bytes. Returns the compressed length, or 0 if
 * the bytes should be stored as they are. Level 0 is the codec's quick default.
 */
size_t halite_coder_compress(struct halite_coder *coder, enum halite_codec codec, unsigned level,
                             const void *in, size_t length, void *out);

/* Fails unless the result is exactly `length` bytes. */
bool halite_coder_decompress(struct halite_coder *coder, enum halite_codec codec, const void *in,
                             size_t stored_length, void *out, size_t length,
                             struct halite_error *err);

#endif
