/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/format/codec.h"

#include <lz4.h>
#include <lz4hc.h>
#include <string.h>
#include <zlib.h>
#include <zstd.h>

#include "halite/base/util.h"

struct halite_coder {
    ZSTD_CCtx *zstd_compressor; /* Made on first use. */
    ZSTD_DCtx *zstd_decompressor;
};

static const struct {
    const char *name;
    unsigned max_level;
} codecs[] = {
    [HALITE_COMPRESS_NONE] = { "none", 0 },
    [HALITE_COMPRESS_LZ4] = { "lz4", LZ4HC_CLEVEL_MAX },
    [HALITE_COMPRESS_ZLIB] = { "zlib", Z_BEST_COMPRESSION },
    [HALITE_COMPRESS_ZSTD] = { "zstd", 22 },
    [HALITE_COMPRESS_AUTO] = { "auto", 22 },
};

const char *halite_codec_name(enum halite_codec codec)
{
    return codecs[codec].name;
}

unsigned halite_codec_max_level(enum halite_codec codec)
{
    return codecs[codec].max_level;
}

struct halite_coder *halite_coder_new(struct halite_error *err)
{
    AUTO_FREE struct halite_coder *coder = halite_alloc(1, sizeof(*coder), err);

    /* Made now, so that running out of memory is never mistaken for damage. */
    if (coder && !(coder->zstd_decompressor = ZSTD_createDCtx())) {
        return halite_fail_null(err, HALITE_IO, "cannot allocate a decompressor");
    }
    return TAKE(coder);
}

void halite_coder_free(struct halite_coder *coder)
{
    if (coder) {
        ZSTD_freeCCtx(coder->zstd_compressor);
        ZSTD_freeDCtx(coder->zstd_decompressor);
        free(coder);
    }
}

size_t halite_coder_compress(struct halite_coder *coder, enum halite_codec codec, unsigned level,
                             const void *in, size_t length, void *out)
{
    int effort = (int)MAX(level, 1);
    size_t stored = length;

    if (codec == HALITE_COMPRESS_LZ4) {
        stored = effort > 1 ? LZ4_compress_HC(in, out, (int)length, (int)length, effort)
                            : LZ4_compress_default(in, out, (int)length, (int)length);
    } else if (codec == HALITE_COMPRESS_ZLIB) {
        stored = compress2(out, &stored, in, length, effort) == Z_OK ? stored : 0;
    } else if (codec == HALITE_COMPRESS_ZSTD &&
               (coder->zstd_compressor || (coder->zstd_compressor = ZSTD_createCCtx()))) {
        stored = ZSTD_compressCCtx(coder->zstd_compressor, out, length, in, length, effort);
        stored = ZSTD_isError(stored) ? 0 : stored;
    }

    /* A gain of under 3% does not repay decompression. */
    return stored < length - length / 32 ? stored : 0;
}

bool halite_coder_decompress(struct halite_coder *coder, enum halite_codec codec, const void *in,
                             size_t stored_length, void *out, size_t length,
                             struct halite_error *err)
{
    size_t got = length;
    bool good = false;

    if (codec == HALITE_COMPRESS_LZ4) {
        good = LZ4_decompress_safe(in, out, (int)stored_length, (int)length) == (int)length;
    } else if (codec == HALITE_COMPRESS_ZLIB) {
        good = uncompress(out, &got, in, stored_length) == Z_OK && got == length;
    } else if (codec == HALITE_COMPRESS_ZSTD) {
        good =
            ZSTD_decompressDCtx(coder->zstd_decompressor, out, length, in, stored_length) == length;
    }
    return good || halite_fail(err, HALITE_CORRUPT, "a unit is not %zu bytes compressed with %s",
                               length, codecs[codec].name);
}
