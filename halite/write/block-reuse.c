/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/write/block-reuse.h"

#include "halite/base/util.h"

/* Of all pages, at most one in so many is unpacked because its block is short. */
#define SHORT_BLOCK_SHARE 16u

struct halite_block_reuse {
    struct halite_packed_memory *packed;
    const struct halite_page_set *pages;
    const struct halite_layout *layout;
    uint64_t *pending;
    uint32_t short_pages, next_block;
    uint64_t to_copy[]; /* By block. */
};

struct halite_block_reuse *halite_block_reuse_new(struct halite_packed_memory *packed,
                                                  const struct halite_page_set *pages,
                                                  const struct halite_layout *layout,
                                                  uint64_t *pending, struct halite_error *err)
{
    size_t bytes = DIV_UP((size_t)packed->info->block_count, 64) * sizeof(uint64_t);
    struct halite_block_reuse *reuse = halite_alloc(1, sizeof(*reuse) + bytes, err);

    if (reuse) {
        reuse->packed = packed;
        reuse->pages = pages;
        reuse->layout = layout;
        reuse->pending = pending;
        for (uint32_t i = 0; i < packed->info->block_count; i++) {
            if (packed->restore->records[i]) {
                bit_set(reuse->to_copy, i);
            }
        }
    }
    return reuse;
}

static uint32_t rank_of(const struct halite_block_reuse *reuse, const struct halite_block *block,
                        uint32_t index)
{
    return halite_page_set_rank(reuse->pages, halite_block_member(block, index));
}

static bool unpack(struct halite_block_reuse *reuse, uint32_t number, struct halite_error *err)
{
    const struct halite_packed_memory *packed = reuse->packed;
    AUTO(halite_block) *block = halite_packed_memory_decode(packed, number, err);

    if (!block || !halite_packed_memory_unpack(reuse->packed, number, err)) {
        return false;
    }
    for (uint32_t i = 0; i < halite_block_pages(block); i++) {
        bit_set(reuse->pending, rank_of(reuse, block, i));
    }
    bit_clear(reuse->to_copy, number);
    return true;
}

bool halite_block_reuse_take_out(struct halite_block_reuse *reuse, uint32_t page,
                                 struct halite_error *err)
{
    if (!halite_page_set_has(reuse->pages, page) || !bit_test(reuse->packed->pages, page)) {
        return true;
    }
    uint32_t number = halite_suspended_restore_find(reuse->packed->restore, page).block;

    return !bit_test(reuse->to_copy, number) || unpack(reuse, number, err);
}

/* Each save ends every origin with a short block. Copied for ever, those would pile up. */
static bool is_short(const struct halite_block_info *block, const struct halite_layout *layout)
{
    return block->bytes < layout->locality_block_bytes / 4 &&
           block->page_count * HALITE_PAGE_BYTES < 2 * layout->locality_block_bytes;
}

static bool choose_one(struct halite_block_reuse *reuse, uint32_t number, uint32_t *sources,
                       struct halite_error *err)
{
    const struct halite_packed_memory *packed = reuse->packed;
    const struct halite_block_info *info = &packed->info->blocks[number];
    AUTO(halite_block) *block = sources ? halite_packed_memory_decode(packed, number, err) : NULL;
    uint32_t members = halite_block_info_pages(info), unstored = 0, zeros = 0;

    if (sources && !block) {
        return false;
    }
    for (uint32_t i = 0; block && i < members; i++) {
        uint32_t source = sources[rank_of(reuse, block, i)];

        unstored += source != 0;
        zeros += source == HALITE_ZERO_PAGE;
    }
    if (unstored == members) {
        bit_clear(reuse->to_copy, number);
        return true;
    }
    /* A zero page has no hash, so the new image may not hold it. Halite never stores one. */
    if (zeros) {
        return unpack(reuse, number, err);
    }
    if (is_short(info, reuse->layout) &&
        reuse->short_pages < halite_page_set_count(reuse->pages) / SHORT_BLOCK_SHARE) {
        reuse->short_pages += members;
        return unpack(reuse, number, err);
    }
    for (uint32_t i = 0; block && i < members; i++) {
        sources[rank_of(reuse, block, i)] = 0;
    }
    return true;
}

bool halite_block_reuse_choose(struct halite_block_reuse *reuse, uint32_t *sources,
                               struct halite_error *err)
{
    for (uint32_t i = 0; reuse && i < reuse->packed->info->block_count; i++) {
        if (bit_test(reuse->to_copy, i) && !choose_one(reuse, i, sources, err)) {
            return false;
        }
    }
    return true;
}

bool halite_block_reuse_next(struct halite_block_reuse *reuse, struct halite_block **block,
                             struct halite_error *err)
{
    const struct halite_packed_memory *packed = reuse->packed;

    while (reuse->next_block < packed->info->block_count &&
           !bit_test(reuse->to_copy, reuse->next_block)) {
        reuse->next_block++;
    }
    *block = NULL;
    if (reuse->next_block == packed->info->block_count) {
        return true;
    }
    struct halite_origin origin = packed->info->blocks[reuse->next_block].origin;

    if (!(*block = halite_packed_memory_decode(packed, reuse->next_block++, err))) {
        return false;
    }
    /* Had the order still named any of it, it would have been taken out. */
    (*block)->origin = origin.kind == HALITE_ORIGIN_ACCESS
                           ? (struct halite_origin){ .kind = HALITE_ORIGIN_PHYSICAL }
                           : origin;
    return true;
}
