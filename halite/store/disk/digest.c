/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/store/disk/digest.h"

#include <inttypes.h>
#include <xxhash.h>

#define PREFIX "xxh128:"
#define GRAINS_IN_READ (HALITE_MAX_VIEW_IO_BYTES / HALITE_GRAIN_BYTES)

unsigned __int128 halite_digest_terms(const uint8_t *bytes, size_t length, uint64_t offset)
{
    unsigned __int128 sum = 0;

    for (size_t at = 0; at < length; at += HALITE_GRAIN_BYTES) {
        if (!halite_is_zero(bytes + at, HALITE_GRAIN_BYTES)) {
            XXH128_hash_t hash = XXH3_128bits_withSeed(bytes + at, HALITE_GRAIN_BYTES,
                                                       (offset + at) / HALITE_GRAIN_BYTES);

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

/* Adds the terms of the grains in `map`, less those that they have in `old`, which may be NULL. */
static bool exchange_terms(struct halite_digest *digest, struct halite_view *view,
                           struct halite_view *old, const uint64_t *map, halite_step_fn *step,
                           struct halite_error *err)
{
    uint64_t count = DIV_UP(digest->disk_bytes, HALITE_GRAIN_BYTES), done = 0, total = 0;
    g_autofree uint8_t *buffer = g_malloc(HALITE_MAX_VIEW_IO_BYTES);

    for (uint64_t word = 0; word < DIV_UP(count, 64); word++) {
        total += __builtin_popcountll(map[word]) * HALITE_GRAIN_BYTES;
    }
    for (uint64_t first = 0, run; done < total; first += run ?: 1) {
        for (run = 0; run < GRAINS_IN_READ && first + run < count && bit_test(map, first + run);) {
            run++;
        }
        uint64_t offset = first * HALITE_GRAIN_BYTES, length = run * HALITE_GRAIN_BYTES;

        if (!run) {
            continue;
        }
        if (!step("Reading disk", done, total, err) ||
            !halite_view_read(view, buffer, length, offset, err)) {
            return false;
        }
        digest->sum += halite_digest_terms(buffer, length, offset);
        if (old) {
            if (!halite_view_read(old, buffer, length, offset, err)) {
                return false;
            }
            digest->sum -= halite_digest_terms(buffer, length, offset);
        }
        done += length;
    }
    return true;
}

char *halite_digest_of(const GPtrArray *layers, unsigned depth, const char *known,
                       halite_step_fn *step, struct halite_error *err)
{
    AUTO(halite_view) *view = halite_view_open(layers, 0, false, err);
    AUTO(halite_view) *old = NULL;
    struct halite_digest digest = { 0 }, below;

    if (!view) {
        return NULL;
    }
    digest.disk_bytes = halite_view_bytes(view);
    /* A disk that has shrunk has lost terms that no layer's map shows. */
    if (depth < layers->len && halite_digest_parse(known, &below) &&
        below.disk_bytes <= digest.disk_bytes) {
        if (!(old = halite_view_open(layers, depth, false, err))) {
            return NULL;
        }
        digest.sum = below.sum;
    }
    AUTO_FREE uint64_t *map =
        old ? halite_view_map_top(view, depth, err) : halite_view_map_data(view, err);

    return map && exchange_terms(&digest, view, old, map, step, err) ? halite_digest_format(&digest)
                                                                     : NULL;
}
