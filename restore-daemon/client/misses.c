/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/client/misses.h"

#include "halite/base/util.h"

/*
 * So many adjacent blocks make a region: if missed in any order, and if one after the other.
 * Linux misses shorter runs all over its code and slabs, and uses a fifth of what they hold.
 */
#define REGION_BLOCKS 16u
#define SCAN_BLOCKS 4u

struct block {
    size_t fault; /* The number of the first on it, from 1; or 0. Traced blocks have none. */
    bool in_region;
};

/* A page that the order lacked, and the number of the fault that stands for it. */
struct find {
    size_t fault;
    uint32_t page;
};

struct misses {
    struct halite_reader *reader;
    const struct halite_image_info *info;
    struct block *blocks;
    struct find *finds;
    size_t find_count, find_capacity;
};

static bool add_find(struct misses *misses, struct find find, struct halite_error *err)
{
    if (!halite_grow(&misses->finds, &misses->find_capacity, misses->find_count + 1, sizeof(find),
                     err)) {
        return false;
    }
    misses->finds[misses->find_count++] = find;
    return true;
}

/* Marks each run of at least `length` missed blocks. */
static void mark_runs(struct misses *misses, uint32_t length, bool in_sequence)
{
    struct block *blocks = misses->blocks;

    for (uint32_t first = 0, end; first < misses->info->block_count; first = end) {
        end = first + 1;
        while (blocks[first].fault && end < misses->info->block_count &&
               blocks[end].fault > (in_sequence ? blocks[end - 1].fault : 0)) {
            end++;
        }
        for (uint32_t block = first; end - first >= length && block < end; block++) {
            blocks[block].in_region = true;
        }
    }
}

/* A fault on a traced block only outran the reads. */
static bool find_faults(struct misses *misses, const struct halite_trace *faults,
                        struct halite_error *err)
{
    for (size_t i = 0; i < faults->count; i++) {
        struct find find = { i + 1, faults->touches[i].page };
        uint32_t block;

        if (!halite_reader_find(misses->reader, find.page, &block, err)) {
            return false;
        }
        if (block == HALITE_NO_BLOCK ||
            misses->info->blocks[block].origin.kind == HALITE_ORIGIN_ACCESS) {
            continue;
        }
        if (!misses->blocks[block].fault) {
            misses->blocks[block].fault = find.fault;
        }
        if (!add_find(misses, find, err)) {
            return false;
        }
    }
    return true;
}

static bool find_regions(struct misses *misses, struct halite_error *err)
{
    for (uint32_t page = 0;;) {
        struct halite_extent extent;

        if (!halite_reader_next_extent(misses->reader, page, &extent, err)) {
            return false;
        }
        if (extent.block == HALITE_NO_BLOCK) {
            return true;
        }
        struct block block = misses->blocks[extent.block];
        uint32_t end = extent.first_page + extent.page_count;

        for (page = extent.first_page; block.in_region && page < end;
             page = (page | (misses->info->memory_block_pages - 1)) + 1) {
            if (!add_find(misses, (struct find){ block.fault, page }, err)) {
                return false;
            }
        }
        page = end;
    }
}

static int compare_finds(const void *left, const void *right)
{
    const struct find *a = left, *b = right;

    return a->fault != b->fault ? (a->fault > b->fault) - (a->fault < b->fault)
                                : (a->page > b->page) - (a->page < b->page);
}

static bool interpret(struct misses *misses, const struct halite_trace *faults,
                      enum halite_evidence *evidence, struct halite_error *err)
{
    size_t missed = 0, in_regions = 0;

    if (!find_faults(misses, faults, err)) {
        return false;
    }
    mark_runs(misses, REGION_BLOCKS, false);
    mark_runs(misses, SCAN_BLOCKS, true);
    for (uint32_t block = 0; block < misses->info->block_count; block++) {
        missed += misses->blocks[block].fault != 0;
        in_regions += misses->blocks[block].in_region;
    }
    *evidence = 4 * in_regions > 3 * missed ? HALITE_SAW_MOVE : HALITE_SAW_MISSES;
    if (in_regions && !find_regions(misses, err)) {
        return false;
    }
    if (misses->finds) {
        qsort(misses->finds, misses->find_count, sizeof(*misses->finds), compare_finds);
    }
    return true;
}

bool halite_misses_interpret(struct halite_reader *reader, const struct halite_trace *faults,
                             struct halite_trace *lacked, enum halite_evidence *evidence,
                             struct halite_error *err)
{
    const struct halite_image_info *info = halite_reader_info(reader);
    AUTO_FREE struct block *blocks = halite_alloc(info->block_count, sizeof(*blocks), err);
    struct misses misses = { .reader = reader, .info = info, .blocks = blocks };
    bool good = blocks && interpret(&misses, faults, evidence, err);

    for (size_t i = 0; good && i < misses.find_count; i++) {
        struct find find = misses.finds[i];

        good = halite_trace_add(
            lacked, (struct halite_touch){ find.page, faults->touches[find.fault - 1].cpu }, err);
    }
    free(misses.finds);
    return good;
}
