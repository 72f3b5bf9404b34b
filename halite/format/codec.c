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

static size_t lz4_compress(struct halite_coder *coder, unsigned level, const void *in,
                           size_t length, void *out, size_t room)
{
    (void)coder;
    if (level > 1) {
        return (size_t)LZ4_compress_HC(in, out, (int)length, (int)room, (int)level);
    }
    return (size_t)LZ4_compress_default(in, out, (int)length, (int)room);
}

static bool lz4_decompress(struct halite_coder *coder, const void *in, size_t stored, void *out,
                           size_t length)
{
    (void)coder;
    return LZ4_decompress_safe(in, out, (int)stored, (int)length) == (int)length;
}

static size_t zlib_compress(struct halite_coder *coder, unsigned level, const void *in,
                            size_t length, void *out, size_t room)
{
    uLongf stored = room;

    (void)coder;
    return compress2(out, &stored, in, length, (int)level) == Z_OK ? stored : 0;
}

static bool zlib_decompress(struct halite_coder *coder, const void *in, size_t stored, void *out,
                            size_t length)
{
    uLongf got = length;

    (void)coder;
    return uncompress(out, &got, in, stored) == Z_OK && got == length;
}

static size_t zstd_compress(struct halite_coder *coder, unsigned level, const void *in,
                            size_t length, void *out, size_t room)
{
    if (!coder->zstd_compressor && !(coder->zstd_compressor = ZSTD_createCCtx())) {
        return 0;
    }
    size_t stored = ZSTD_compressCCtx(coder->zstd_compressor, out, room, in, length, (int)level);

    return ZSTD_isError(stored) ? 0 : stored;
}

static bool zstd_decompress(struct halite_coder *coder, const void *in, size_t stored, void *out,
                            size_t length)
{
    return ZSTD_decompressDCtx(coder->zstd_decompressor, out, length, in, stored) == length;
}

static const struct {
    const char *name;
    unsigned max_level;
    size_t (*compress)(struct halite_coder *coder, unsigned level, const void *in, size_t length,
                       void *out, size_t room);
    bool (*decompress)(struct halite_coder *coder, const void *in, size_t stored, void *out,
                       size_t length);
} codecs[] = {
    [HALITE_COMPRESS_NONE] = { "none", 0, NULL, NULL },
    [HALITE_COMPRESS_LZ4] = { "lz4", LZ4HC_CLEVEL_MAX, lz4_compress, lz4_decompress },
    [HALITE_COMPRESS_ZLIB] = { "zlib", Z_BEST_COMPRESSION, zlib_compress, zlib_decompress },
    [HALITE_COMPRESS_ZSTD] = { "zstd", 22, zstd_compress, zstd_decompress },
    [HALITE_COMPRESS_AUTO] = { "auto", 22, NULL, NULL },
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
    if (!codecs[codec].compress) {
        return 0;
    }
    size_t stored = codecs[codec].compress(coder, MAX(level, 1), in, length, out, length);

    /* A gain of under 3% does not repay decompression. */
    return stored < length - length / 32 ? stored : 0;
}

bool halite_coder_decompress(struct halite_coder *coder, enum halite_codec codec, const void *in,
                             size_t stored_length, void *out, size_t length,
                             struct halite_error *err)
{
    if (!codecs[codec].decompress ||
        !codecs[codec].decompress(coder, in, stored_length, out, length)) {
        return halite_fail(err, HALITE_CORRUPT, "a unit is not %zu bytes compressed with %s",
                           length, codecs[codec].name);
    }
    return true;
}
