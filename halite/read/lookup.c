/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/read/lookup.h"

#include <stdatomic.h>

#include "halite/base/util.h"

struct part {
    uint8_t *record; /* Under the lock; from when it is fed until it is decoded. */
    uint32_t count;
    _Atomic(struct halite_extent *) extents; /* Publishes them and `count`, which never change. */
};

struct halite_lookup {
    const struct halite_preamble *preamble;
    const struct halite_directory *directory;
    uint32_t page_count;
    pthread_mutex_t lock;
    struct part parts[]; /* By directory entry. */
};

struct halite_lookup *halite_lookup_new(const struct halite_preamble *preamble,
                                        const struct halite_directory *directory,
                                        uint32_t page_count, struct halite_error *err)
{
    struct halite_lookup *lookup =
        halite_alloc(1, sizeof(*lookup) + directory->part_count * sizeof(struct part), err);

    if (lookup) {
        lookup->preamble = preamble;
        lookup->directory = directory;
        lookup->page_count = page_count;
        pthread_mutex_init(&lookup->lock, NULL);
    }
    return lookup;
}

void halite_lookup_free(struct halite_lookup *lookup)
{
    if (!lookup) {
        return;
    }
    for (uint32_t i = 0; i < lookup->directory->part_count; i++) {
        free(lookup->parts[i].record);
        free(lookup->parts[i].extents);
    }
    pthread_mutex_destroy(&lookup->lock);
    free(lookup);
}

static bool is_lacking_locked(const struct part *part)
{
    return !part->record && !part->extents;
}

bool halite_lookup_feed(struct halite_lookup *lookup, uint64_t offset, const uint8_t *bytes,
                        size_t length, struct halite_error *err)
{
    LOCK_GUARD(&lookup->lock);
    for (uint32_t i = 0; i < lookup->directory->part_count; i++) {
        const struct halite_map_part *entry = &lookup->directory->parts[i];
        struct part *part = &lookup->parts[i];

        if (entry->offset >= offset && entry->offset + entry->bytes <= offset + length &&
            is_lacking_locked(part)) {
            if (!(part->record = halite_alloc(entry->bytes, 1, err))) {
                return false;
            }
            memcpy(part->record, bytes + (entry->offset - offset), entry->bytes);
        }
    }
    return true;
}

uint64_t halite_lookup_lacks(struct halite_lookup *lookup, uint64_t *offset)
{
    uint64_t end = *offset = 0;

    LOCK_GUARD(&lookup->lock);
    for (uint32_t i = 0; i < lookup->directory->part_count; i++) {
        const struct halite_map_part *entry = &lookup->directory->parts[i];

        if (is_lacking_locked(&lookup->parts[i])) {
            *offset = end ? *offset : entry->offset;
            end = entry->offset + entry->bytes;
        }
    }
    return end - *offset;
}

static bool decode(struct halite_lookup *lookup, uint32_t index, struct halite_error *err)
{
    LOCK_GUARD(&lookup->lock);
    const struct halite_map_part *entry = &lookup->directory->parts[index];
    struct part *part = &lookup->parts[index];
    AUTO_FREE uint8_t *record = TAKE(part->record);
    struct halite_decoder payload;

    if (!record) {
        return true;
    }
    if (halite_record_open(record, entry->bytes, HALITE_RECORD_MAP, lookup->preamble, entry->offset,
                           &payload, err)) {
        part->extents = halite_map_decode(&payload, entry->number, lookup->page_count,
                                          lookup->directory->block_count, &part->count, err);
    }
    return part->extents;
}

static uint32_t end_of(const struct halite_extent *extent)
{
    return extent->first_page + extent->page_count;
}

/* Narrows `place` from a whole part of zeros. */
static void find_in_part(const struct halite_extent *extents, uint32_t count, uint32_t page,
                         struct halite_place *place)
{
    uint32_t low = LOWER_BOUND(i, count, end_of(&extents[i]) <= page);

    if (low < count && extents[low].first_page <= page) {
        place->kind = HALITE_PLACE_BLOCK;
        place->extent = extents[low];
        return;
    }
    uint32_t first = low ? end_of(&extents[low - 1]) : place->extent.first_page;
    uint32_t end = low < count ? extents[low].first_page : end_of(&place->extent);

    place->extent = (struct halite_extent){ first, end - first, HALITE_NO_BLOCK };
}

bool halite_lookup_find(struct halite_lookup *lookup, uint32_t page, struct halite_place *place,
                        struct halite_error *err)
{
    const struct halite_directory *directory = lookup->directory;
    uint32_t number = page / HALITE_MAP_PART_PAGES;
    uint32_t index = LOWER_BOUND(i, directory->part_count, directory->parts[i].number < number);

    *place = (struct halite_place){
        .kind = HALITE_PLACE_ZERO,
        .extent = { number * HALITE_MAP_PART_PAGES, HALITE_MAP_PART_PAGES, HALITE_NO_BLOCK },
        .part = index,
    };
    if (index == directory->part_count || directory->parts[index].number != number) {
        return true;
    }
    struct part *part = &lookup->parts[index];
    bool good = part->extents || decode(lookup, index, err);
    const struct halite_extent *extents = part->extents;

    if (extents) {
        find_in_part(extents, part->count, page, place);
    } else {
        place->kind = HALITE_PLACE_UNKNOWN;
    }
    return good;
}
