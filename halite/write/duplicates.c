/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Two passes. The first, on all processors, leaves the hash of a sample of each page in the array
 * that will hold the chains. The second looks the hashes up, and reads only likely copies.
 */
#include "halite/write/duplicates.h"

#include <string.h>
#include <xxhash.h>

#include "halite/base/threads.h"
#include "halite/base/util.h"
#include "halite/write/layout.h"
#include "halite/write/similar.h"

#define SAMPLE_LINES 4u
#define LINE_BYTES 64u
#define SLICE_PAGES 4096u /* Whole words of the bitmap, so that threads share none. */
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

    /* Counters of the first pass; they publish nothing. */
    _Atomic uint64_t next_rank, zero_count, hashed_count;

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

static bool hash_pages(void *opaque, const atomic_bool *stop, struct halite_error *err)
{
    struct finder *finder = opaque;
    const struct halite_memory *memory = finder->memory;
    uint32_t count = halite_page_set_count(finder->pages);
    uint8_t scratch[HALITE_PAGE_BYTES];

    while (!*stop) {
        uint64_t start = atomic_fetch_add(&finder->next_rank, SLICE_PAGES), zeros = 0, hashed = 0;

        if (start >= count) {
            break;
        }
        uint32_t page = halite_page_set_at(finder->pages, (uint32_t)start);

        for (uint64_t rank = start; rank < MIN(start + SLICE_PAGES, count);
             rank++, page = halite_page_set_next(finder->pages, page + 1)) {
            if (!bit_test(finder->pending, rank)) {
                continue;
            }
            const uint8_t *bytes = memory->page(memory->opaque, page, scratch, err);

            if (!bytes) {
                return false;
            }
            if (halite_page_is_zero(bytes)) {
                pass_over(finder, page, rank);
                zeros++;
                continue;
            }
            if (finder->signatures) {
                finder->signatures[rank] = halite_page_signature(bytes);
            }
            finder->slots[rank] = sample_hash(bytes);
            hashed++;
        }
        finder->zero_count += zeros;
        finder->hashed_count += hashed;
    }
    return true;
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

    if (!slots || !halite_threads_run("halite-hash", hash_pages, &finder, err)) {
        return NULL;
    }
    finder.table_size = finder.hashed_count + finder.hashed_count / 8;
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
    *zero_count = finder.zero_count;
    return TAKE(slots);
}
