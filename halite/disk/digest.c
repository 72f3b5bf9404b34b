/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/disk/digest.h"

#include "halite/job/progress.h"

#include <inttypes.h>
#include <xxhash.h>

#define PREFIX "xxh128:"

G_STATIC_ASSERT(HALITE_STRIPE_BYTES ==
                64 * HALITE_DISK_BLOCK_BYTES); /* A word of a bitmap of blocks. */

unsigned __int128 halite_digest_terms(const uint8_t *bytes, size_t length, uint64_t offset)
{
    unsigned __int128 sum = 0;

    for (size_t at = 0; at < length; at += HALITE_DISK_BLOCK_BYTES) {
        if (!halite_is_zero(bytes + at, HALITE_DISK_BLOCK_BYTES)) {
            XXH128_hash_t hash = XXH3_128bits_withSeed(bytes + at, HALITE_DISK_BLOCK_BYTES,
                                                       (offset + at) / HALITE_DISK_BLOCK_BYTES);

            sum += (unsigned __int128)hash.high64 << 64 | hash.low64;
        }
    }
    return sum;
}

char *halite_digest_format(const struct halite_digest *digest)
{
    return g_strdup_printf(PREFIX "%" PRIu64 ":%016" PRIx64 "%016" PRIx64, digest->disk_bytes,
                           (uint64_t)(digest->sum >> 64), (uint64_t)digest->sum);
}

bool halite_digest_parse(const char *text, struct halite_digest *digest)
{
    char *hex;

    if (!text ||
        !g_regex_match_simple("^" PREFIX "(0|[1-9][0-9]{0,17}):[0-9a-f]{32}\\z", text, 0, 0)) {
        return false;
    }
    *digest = (struct halite_digest){ g_ascii_strtoull(text + strlen(PREFIX), &hex, 10), 0 };
    while (*++hex) {
        digest->sum = digest->sum << 4 | (unsigned)g_ascii_xdigit_value(*hex);
    }
    return true;
}

char *halite_sums_format(const struct halite_sums *sums)
{
    struct halite_digest digest = { sums->disk_bytes, 0 };

    for (unsigned i = 0; i < HALITE_PART_COUNT; i++) {
        digest.sum += sums->parts[i];
    }
    return halite_digest_format(&digest);
}

/* Sums the terms of those blocks of a stripe whose bits are set. */
static bool read_stripe(struct halite_nbd *nbd, uint64_t stripe, uint64_t blocks, uint8_t *buffer,
                        unsigned __int128 *sum, struct halite_error *err)
{
    for (unsigned first = 0, run; first < 64; first += run ?: 1) {
        for (run = 0; first + run < 64 && bit_test(&blocks, first + run);) {
            run++;
        }
        uint64_t offset = stripe * HALITE_STRIPE_BYTES + first * HALITE_DISK_BLOCK_BYTES;

        if (!halite_nbd_read(nbd, buffer, run * HALITE_DISK_BLOCK_BYTES, offset, err)) {
            return false;
        }
        *sum += halite_digest_terms(buffer, run * HALITE_DISK_BLOCK_BYTES, offset);
    }
    return true;
}

/* Adds the terms of the blocks in `map`, less those that they have in `old`, which may be NULL. */
static bool exchange_terms(struct halite_sums *sums, uint32_t parts, struct halite_nbd *nbd,
                           struct halite_nbd *old, const uint64_t *map, struct halite_error *err)
{
    uint64_t count = DIV_UP(sums->disk_bytes, HALITE_STRIPE_BYTES), done = 0, total = 0;
    g_autoptr(GArray) stripes = g_array_new(false, false, sizeof(uint64_t));
    g_autofree uint8_t *buffer = g_malloc(HALITE_STRIPE_BYTES);

    for (uint64_t stripe = 0; stripe < count; stripe++) {
        if (map[stripe] && parts >> stripe % HALITE_PART_COUNT & 1) {
            g_array_append_val(stripes, stripe);
            total += __builtin_popcountll(map[stripe]) * HALITE_DISK_BLOCK_BYTES;
        }
    }
    for (guint i = 0; i < stripes->len; i++) {
        uint64_t stripe = g_array_index(stripes, uint64_t, i);
        unsigned __int128 added = 0, removed = 0;

        if (!progress_step("Reading disk", done, total, err) ||
            !read_stripe(nbd, stripe, map[stripe], buffer, &added, err) ||
            (old && !read_stripe(old, stripe, map[stripe], buffer, &removed, err))) {
            return false;
        }
        sums->parts[stripe % HALITE_PART_COUNT] += added - removed;
        done += __builtin_popcountll(map[stripe]) * HALITE_DISK_BLOCK_BYTES;
    }
    return true;
}

bool halite_sums_read(const GPtrArray *layers, uint32_t parts, struct halite_sums *sums,
                      struct halite_error *err)
{
    AUTO(halite_nbd) *nbd = halite_nbd_open(layers, 0, false, err);
    AUTO_FREE uint64_t *map = nbd ? halite_nbd_map_data(nbd, err) : NULL;

    *sums = (struct halite_sums){ .disk_bytes = nbd ? halite_nbd_bytes(nbd) : 0 };
    return map && exchange_terms(sums, parts, nbd, NULL, map, err);
}

bool halite_sums_advance(const GPtrArray *layers, unsigned depth, struct halite_sums *sums,
                         struct halite_error *err)
{
    AUTO(halite_nbd) *nbd = halite_nbd_open(layers, 0, false, err);

    /* A disk that has shrunk has lost terms that no layer's map shows. */
    if (!nbd || halite_nbd_bytes(nbd) < sums->disk_bytes) {
        return nbd && halite_sums_read(layers, HALITE_ALL_PARTS, sums, err);
    }
    AUTO(halite_nbd) *old = halite_nbd_open(layers, depth, false, err);
    AUTO_FREE uint64_t *map = old ? halite_nbd_map_top(nbd, depth, err) : NULL;

    sums->disk_bytes = halite_nbd_bytes(nbd);
    return map && exchange_terms(sums, HALITE_ALL_PARTS, nbd, old, map, err);
}

char *halite_digest_of(const GPtrArray *layers, unsigned depth, const char *known,
                       struct halite_error *err)
{
    struct halite_digest below = { 0 };
    bool is_known = depth < layers->len && halite_digest_parse(known, &below);
    struct halite_sums sums = { below.disk_bytes, { below.sum } };

    return (is_known ? halite_sums_advance(layers, depth, &sums, err)
                     : halite_sums_read(layers, HALITE_ALL_PARTS, &sums, err))
               ? halite_sums_format(&sums)
               : NULL;
}
