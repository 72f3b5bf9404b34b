/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/write/similar.h"

#include "halite/base/bytes.h"
#include "halite/base/util.h"
#include "halite/guest/machine.h"

#define MIXER UINT64_C(0x9e3779b97f4a7c15)
/*
 * The 64 words that it takes to shift one out of the hash. Shorter windows recur in pages that have
 * little else in common, such as those of one table.
 */
#define WINDOW_BYTES 512u
#define PROBE_LIMIT 8u

struct halite_sightings {
    uint64_t size;
    struct sighting {
        uint32_t signature, place;
    } table[];
};

static uint64_t roll(uint64_t hash, const uint8_t *word)
{
    return 2 * hash + load_le64(word) * MIXER;
}

/* The greatest hash of any window. */
uint32_t halite_page_signature(const uint8_t *bytes)
{
    uint64_t hash = 0, greatest = 0;

    for (size_t at = 0; at < WINDOW_BYTES; at += 8) {
        hash = roll(hash, bytes + at);
    }
#pragma GCC unroll 8
    for (size_t at = WINDOW_BYTES; at < HALITE_PAGE_BYTES; at += 8) {
        hash = roll(hash, bytes + at);
        greatest = MAX(greatest, hash);
    }
    return (uint32_t)(greatest * MIXER >> 32) | 1;
}

struct halite_sightings *halite_sightings_new(uint32_t count, struct halite_error *err)
{
    uint64_t size = (uint64_t)count + count / 8;
    struct halite_sightings *sightings =
        halite_alloc(1, sizeof(*sightings) + (size + PROBE_LIMIT) * sizeof(struct sighting), err);

    if (sightings) {
        sightings->size = size;
    }
    return sightings;
}

uint32_t halite_sightings_meet(struct halite_sightings *sightings, uint32_t signature,
                               uint32_t place)
{
    struct sighting *entry = &sightings->table[signature * sightings->size >> 32];
    const struct sighting *last = entry + PROBE_LIMIT - 1;

    while (entry->signature && entry->signature != signature && entry < last) {
        entry++;
    }
    if (entry->signature != signature) {
        *entry = (struct sighting){ signature, place };
    }
    return entry->place;
}
