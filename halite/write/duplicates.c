/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Two passes. The first, on all processors, leaves the hash of a sample of each page in the array
 * that will hold the chains. The second looks the hashes up, and reads only likely copies.
 */
#include "halite/write/duplicates.h"

#include <string.h>
#include <xxhash.h>

#include "halite/base/util.h"
#include "halite/write/layout.h"
#include "halite/write/similar.h"

#define SAMPLE_LINES 4u
#define LINE_BYTES 64u
#define PROBE_LIMIT 8u

struct entry {
    uint32_t page;
    uint32_t tag : 28; /* Not 0 if the entry is in use. */
    uint32_t copy_count : 4;
};
_Static_assert(HALITE_MAX_PAGE_COPIES < 16, "copy_count has four bits");

struct finder {
    const struct halite_memory *memory;
    const struct halite_page_set *pages;
    uint64_t *pending;
    uint32_t *slots; /* By rank: first its hash, then the next in its chain. */
    uint32_t *signatures;

    struct entry *table;
    uint64_t table_size;
};

static uint32_t sample_hash(const uint8_t *bytes)
{
    uint8_t sample[SAMPLE_LINES][LINE_BYTES];

    for (size_t i = 0; i < SAMPLE_LINES; i++) {
        memcpy(sample[i], bytes + i * 19 * LINE_BYTES, LINE_BYTES);
    }
    return (uint32_t)XXH3_64bits(sample, sizeof(sample));
}

static void pass_over(struct finder *finder, uint32_t page, uint64_t rank)
{
    bit_clear(finder->pending, rank);
    if (finder->signatures) {
        finder->signatures[rank] = 0;
    }
    if (finder->memory->release) {
        finder->memory->release(finder->memory->opaque, &page, 1);
    }
}

static bool hash_page(void *opaque, uint32_t page, uint32_t rank, uint8_t *scratch,
                      struct halite_error *err)
{
    struct finder *finder = opaque;

    if (!bit_test(finder->pending, rank)) {
        return true;
    }
    const uint8_t *bytes = finder->memory->page(finder->memory->opaque, page, scratch, err);

    if (bytes && halite_page_is_zero(bytes)) {
        pass_over(finder, page, rank);
    } else if (bytes) {
        if (finder->signatures) {
            finder->signatures[rank] = halite_page_signature(bytes);
        }
        finder->slots[rank] = sample_hash(bytes);
    }
    return bytes;
}

static uint64_t count_pending(const struct finder *finder)
{
    uint64_t count = 0;

    for (uint32_t i = 0; i < DIV_UP(halite_page_set_count(finder->pages), 64); i++) {
        count += __builtin_popcountll(finder->pending[i]);
    }
    return count;
}

static bool compare(const struct halite_memory *memory, uint32_t a, uint32_t b, bool *equal,
                    struct halite_error *err)
{
    uint8_t scratch[2][HALITE_PAGE_BYTES];
    const uint8_t *left = memory->page(memory->opaque, a, scratch[0], err);
    const uint8_t *right = left ? memory->page(memory->opaque, b, scratch[1], err) : NULL;

    *equal = right && memcmp(left, right, HALITE_PAGE_BYTES) == 0;
    return right;
}

/* Makes the page a copy of an earlier one if it can, and otherwise an original for later ones. */
static bool match(struct finder *finder, uint32_t page, uint32_t rank, struct halite_error *err)
{
    uint32_t hash = finder->slots[rank];
    struct entry fresh = { .page = page, .tag = (hash & 0xfffffff) | 1 };
    struct entry *entry = &finder->table[hash * finder->table_size >> 32];
    const struct entry *last = entry + PROBE_LIMIT - 1;

    finder->slots[rank] = 0;
    for (; entry->tag && entry < last; entry++) {
        bool equal = false;

        if (entry->tag == fresh.tag && !compare(finder->memory, entry->page, page, &equal, err)) {
            return false;
        }
        if (equal && entry->copy_count == HALITE_MAX_PAGE_COPIES) {
            break;
        }
        if (equal) {
            uint32_t *head = &finder->slots[halite_page_set_rank(finder->pages, entry->page)];

            finder->slots[rank] = *head;
            *head = page + 1;
            entry->copy_count++;
            pass_over(finder, page, rank);
            return true;
        }
    }
    *entry = fresh;
    return true;
}

uint32_t *halite_duplicates_find(const struct halite_memory *memory,
                                 const struct halite_page_set *pages, uint64_t *pending,
                                 uint32_t *signatures, uint64_t *zero_count,
                                 struct halite_error *err)
{
    AUTO_FREE uint32_t *slots = halite_alloc(halite_page_set_count(pages), sizeof(*slots), err);
    struct finder finder = {
        .memory = memory,
        .pages = pages,
        .pending = pending,
        .slots = slots,
        .signatures = signatures,
    };

    uint64_t visited = count_pending(&finder);

    if (!slots || !halite_memory_scan(pages, hash_page, &finder, err)) {
        return NULL;
    }
    uint64_t hashed = count_pending(&finder);

    finder.table_size = hashed + hashed / 8;
    AUTO_FREE struct entry *table =
        halite_alloc(finder.table_size + PROBE_LIMIT, sizeof(*table), err);

    if (!table) {
        return NULL;
    }
    finder.table = table;
    for (uint32_t rank = 0, page = halite_page_set_next(pages, 0); page != HALITE_NO_PAGE;
         rank++, page = halite_page_set_next(pages, page + 1)) {
        if (bit_test(pending, rank) && !match(&finder, page, rank, err)) {
            return NULL;
        }
    }
    *zero_count = visited - hashed;
    return TAKE(slots);
}
