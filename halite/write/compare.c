/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/write/compare.h"

#include "halite/base/util.h"

/* The source of a page that equals the template's, until its block is known. */
#define UNCHANGED (HALITE_ZERO_PAGE - 1)

struct comparison {
    const struct halite_memory *memory;
    const struct halite_packed_memory *packed;
    const struct halite_page_set *pages;
    const struct halite_hasher *hasher;
    const struct halite_template *tmpl;

    /* By rank. */
    struct halite_hash *hashes;
    uint32_t *sources;
};

void halite_parent_clear(struct halite_parent *parent)
{
    halite_block_refs_clear(&parent->blocks);
    halite_hashes_clear(&parent->hashes);
    free(parent->extents);
    *parent = (struct halite_parent){ 0 };
}

static void hash_page(struct comparison *job, uint32_t page, uint64_t rank, const uint8_t *bytes)
{
    if (halite_page_is_zero(bytes)) {
        job->sources[rank] = HALITE_ZERO_PAGE;
    } else if (job->tmpl) {
        job->sources[rank] = halite_template_equals(job->tmpl, page, bytes) ? UNCHANGED : 0;
    } else {
        job->hashes[rank] = halite_hasher_run(job->hasher, bytes);
    }
}

static bool hash_unpacked(void *opaque, uint32_t page, uint32_t count, const uint8_t *bytes,
                          struct halite_error *err)
{
    struct comparison *job = opaque;
    uint32_t rank = halite_page_set_rank(job->pages, page);

    (void)err;
    for (uint32_t i = 0; i < count; i++) {
        hash_page(job, page + i, rank + i, bytes + i * HALITE_PAGE_BYTES);
    }
    return true;
}

static bool hash_present(void *opaque, uint32_t page, uint32_t rank, uint8_t *scratch,
                         struct halite_error *err)
{
    struct comparison *job = opaque;

    if (job->packed && bit_test(job->packed->pages, page)) {
        return true;
    }
    const uint8_t *bytes = job->memory->page(job->memory->opaque, page, scratch, err);

    if (bytes) {
        hash_page(job, page, rank, bytes);
    }
    return bytes;
}

static void match(struct comparison *job, const struct halite_parent *parent)
{
    for (size_t i = 0, old = 0; i < parent->extent_count; i++) {
        struct halite_extent extent = parent->extents[i];

        for (uint32_t page = extent.first_page; page < extent.first_page + extent.page_count;
             page++, old++) {
            uint32_t rank = halite_page_set_rank(job->pages, page);

            if (halite_page_set_has(job->pages, page) &&
                (job->tmpl
                     ? job->sources[rank] == UNCHANGED
                     : !job->sources[rank] && memcmp(&job->hashes[rank], &parent->hashes.items[old],
                                                     sizeof(*job->hashes)) == 0)) {
                job->sources[rank] = extent.block + 1;
            }
        }
    }
}

uint32_t *halite_compare(const struct halite_memory *memory,
                         const struct halite_packed_memory *packed,
                         const struct halite_page_set *pages, const struct halite_parent *parent,
                         struct halite_hashes *hashes, struct halite_error *err)
{
    uint32_t count = halite_page_set_count(pages);
    AUTO_FREE struct halite_hasher *hasher = halite_hasher_new(&hashes->key, err);
    AUTO_FREE uint32_t *sources = halite_alloc(count, sizeof(*sources), err);

    hashes->items = parent->tmpl ? NULL : halite_alloc(count, sizeof(*hashes->items), err);
    struct comparison job = {
        memory, packed, pages, hasher, parent->tmpl, .hashes = hashes->items, .sources = sources
    };
    struct halite_installer installer = { .put = hash_unpacked, .opaque = &job };

    if (!hasher || !sources || !(hashes->items || parent->tmpl) ||
        !halite_memory_scan(pages, hash_present, &job, err) ||
        (packed && !halite_packed_memory_scan(packed, &installer, err))) {
        return NULL;
    }
    match(&job, parent);
    for (uint32_t rank = 0; rank < count; rank++) {
        if (sources[rank] == UNCHANGED) {
            sources[rank] = 0;
        } else if (hashes->items && sources[rank] != HALITE_ZERO_PAGE) {
            hashes->items[hashes->count++] = hashes->items[rank];
        }
    }
    return TAKE(sources);
}
