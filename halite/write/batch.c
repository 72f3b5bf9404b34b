/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Traced memory goes in small units, so that a fault waits for little decompression. Other memory
 * goes in one large unit a block, which compresses 10-15% better; as its compressed size is known
 * only afterwards, its page count comes from how well the last few units did.
 */
#include "halite/write/batch.h"

#include <errno.h>

#include "halite/base/util.h"
#include "halite/format/record.h"

#define HOT_UNIT_PAGES 8u
/* Bounds the decompression behind one fault, however well the memory compresses. */
#define COLD_UNIT_MAX_RATIO 8u

struct halite_cutter {
    const struct halite_memory *memory;
    enum halite_codec codec;
    unsigned level;
    uint32_t memory_block_pages;
    uint32_t target_bytes;
    struct halite_coder *coder;
    uint32_t cold_unit_pages;
    uint64_t recent_pages, recent_bytes; /* Of cold units; each counts half as much as the next. */

    uint8_t *plain; /* The open unit. */

    /* The open block. */
    struct halite_block block;
    uint8_t *stored;
    size_t stored_bytes;
    struct halite_unit units[HALITE_MAX_BLOCK_PAGES];
    uint32_t pages[HALITE_MAX_BLOCK_PAGES];
    struct halite_copy copies[HALITE_MAX_BLOCK_PAGES * HALITE_MAX_PAGE_COPIES];
};

void halite_batch_free(struct halite_batch *batch)
{
    if (batch) {
        free(batch->records.bytes);
        free(batch->blocks);
        free(batch->members);
        free(batch);
    }
}

struct halite_cutter *halite_cutter_new(const struct halite_memory *memory,
                                        const struct halite_layout *layout,
                                        struct halite_error *err)
{
    AUTO(halite_cutter) *cutter = halite_alloc(1, sizeof(*cutter), err);

    if (!cutter || !(cutter->coder = halite_coder_new(err)) ||
        !(cutter->plain = halite_alloc_pages(HALITE_MAX_BLOCK_PAGES, err)) ||
        !(cutter->stored = halite_alloc_pages(HALITE_MAX_BLOCK_PAGES, err))) {
        return NULL;
    }
    cutter->memory = memory;
    cutter->codec = layout->codec == HALITE_COMPRESS_AUTO ? HALITE_COMPRESS_ZSTD : layout->codec;
    cutter->level = layout->level;
    cutter->memory_block_pages = (uint32_t)(layout->memory_block_bytes / HALITE_PAGE_BYTES);
    cutter->target_bytes = (uint32_t)layout->locality_block_bytes;
    cutter->cold_unit_pages = (uint32_t)(cutter->target_bytes / HALITE_PAGE_BYTES);
    return TAKE(cutter);
}

void halite_cutter_free(struct halite_cutter *cutter)
{
    if (cutter) {
        halite_coder_free(cutter->coder);
        halite_free_pages(cutter->plain, HALITE_MAX_BLOCK_PAGES);
        halite_free_pages(cutter->stored, HALITE_MAX_BLOCK_PAGES);
        free(cutter);
    }
}

static void open_block(struct halite_cutter *cutter, struct halite_origin origin)
{
    /* The codec stays "none" unless it gains something on a unit. */
    cutter->block = (struct halite_block){
        .origin = origin,
        .codec = HALITE_COMPRESS_NONE,
        .units = cutter->units,
        .pages = cutter->pages,
        .copies = cutter->copies,
    };
    cutter->stored_bytes = 0;
}

bool halite_batch_add_block(struct halite_batch *batch, const struct halite_block *block,
                            struct halite_error *err)
{
    size_t position = halite_record_begin(&batch->records);

    halite_block_encode(block, &batch->records);
    halite_record_end(&batch->records, position, HALITE_RECORD_BLOCK);
    if (batch->records.failed) {
        return halite_fail_errno(err, ENOMEM, "cannot encode a block");
    }
    if (!halite_grow(&batch->blocks, &batch->block_capacity, batch->block_count + 1,
                     sizeof(*batch->blocks), err) ||
        !halite_grow(&batch->members, &batch->member_capacity,
                     batch->member_count + halite_block_pages(block), sizeof(*batch->members),
                     err)) {
        return false;
    }
    batch->blocks[batch->block_count++] = (struct halite_block_info){
        .bytes = (uint32_t)(batch->records.length - position),
        .page_count = block->page_count,
        .copy_count = block->copy_count,
        .codec = block->codec,
        .origin = block->origin,
    };
    for (uint32_t i = 0; i < halite_block_pages(block); i++) {
        batch->members[batch->member_count++] = halite_block_member(block, i);
    }
    batch->copy_count += block->copy_count;
    return true;
}

static bool close_block(struct halite_cutter *cutter, struct halite_batch *batch,
                        struct halite_error *err)
{
    bool good = halite_batch_add_block(batch, &cutter->block, err);

    open_block(cutter, batch->origin);
    return good;
}

/* Moves *page on along its chain, unless it is the last. */
static bool next_copy(const struct halite_chains *chains, uint32_t *page)
{
    uint32_t next = chains->next ? chains->next[halite_page_set_rank(chains->pages, *page)] : 0;

    if (next) {
        *page = next - 1;
    }
    return next;
}

/* Reads pages from *next on into `unit`, until it has `wanted` and a memory block has ended. */
static bool gather(struct halite_cutter *cutter, const struct halite_batch *batch, uint32_t *next,
                   uint32_t wanted, struct halite_unit *unit, struct halite_error *err)
{
    struct halite_block *block = &cutter->block;

    *unit = (struct halite_unit){ .first_slot = block->page_count };
    for (; *next < batch->page_count; ++*next) {
        uint32_t page = batch->pages[*next];
        uint8_t *place = cutter->plain + unit->page_count * HALITE_PAGE_BYTES;

        if (unit->page_count >= wanted &&
            (page ^ batch->pages[*next - 1]) >= cutter->memory_block_pages) {
            break;
        }
        const uint8_t *bytes = cutter->memory->page(cutter->memory->opaque, page, place, err);

        if (!bytes) {
            return false;
        }
        if (halite_page_is_zero(bytes)) {
            continue;
        }
        if (bytes != place) {
            memcpy(place, bytes, HALITE_PAGE_BYTES);
        }
        for (uint32_t copy = page; next_copy(&batch->copies, &copy);) {
            block->copies[block->copy_count++] = (struct halite_copy){ block->page_count, copy };
        }
        block->pages[block->page_count++] = page;
        unit->page_count++;
    }
    return true;
}

static void store(struct halite_cutter *cutter, struct halite_unit *unit)
{
    size_t length = unit->page_count * HALITE_PAGE_BYTES;
    uint8_t *place = cutter->stored + cutter->stored_bytes;
    size_t stored = halite_coder_compress(cutter->coder, cutter->codec, cutter->level,
                                          cutter->plain, length, place);

    if (stored) {
        cutter->block.codec = cutter->codec;
    } else {
        memcpy(place, cutter->plain, length);
        stored = length;
    }
    unit->stored = place;
    unit->stored_bytes = (uint32_t)stored;
    cutter->stored_bytes += stored;
    cutter->block.units[cutter->block.unit_count++] = *unit;
}

static uint32_t unit_pages(const struct halite_cutter *cutter, bool hot, uint32_t pages_left)
{
    if (hot) {
        return MIN(HOT_UNIT_PAGES, cutter->target_bytes / HALITE_PAGE_BYTES);
    }
    /* Share what is left evenly, rather than end on a sliver. */
    uint32_t units = (pages_left + cutter->cold_unit_pages / 2) / cutter->cold_unit_pages;

    return DIV_UP(pages_left, MAX(units, 1));
}

static void learn_from(struct halite_cutter *cutter, const struct halite_unit *unit)
{
    uint64_t target = cutter->target_bytes;

    cutter->recent_pages = cutter->recent_pages / 2 + unit->page_count;
    cutter->recent_bytes = cutter->recent_bytes / 2 + unit->stored_bytes;
    uint64_t pages = target * cutter->recent_pages / cutter->recent_bytes;

    cutter->cold_unit_pages =
        (uint32_t)MIN(MAX(pages, 1), target * COLD_UNIT_MAX_RATIO / HALITE_PAGE_BYTES);
}

/* Whether the block is nearer its target now than it would be after the unit after `last`. */
static bool is_full(const struct halite_cutter *cutter, const struct halite_unit *last, bool hot,
                    uint32_t pages_left)
{
    /* A sliver at the end of a traced batch would cost the guest a read of its own. */
    if (hot && pages_left < cutter->block.page_count / 2) {
        return false;
    }
    uint64_t next_bytes =
        hot ? last->stored_bytes
            : cutter->cold_unit_pages * cutter->recent_bytes / cutter->recent_pages;

    return cutter->stored_bytes + next_bytes / 2 >= cutter->target_bytes;
}

bool halite_cutter_run(struct halite_cutter *cutter, struct halite_batch *batch,
                       struct halite_error *err)
{
    bool hot = batch->origin.kind == HALITE_ORIGIN_ACCESS;

    open_block(cutter, batch->origin);
    for (uint32_t next = 0; next < batch->page_count;) {
        struct halite_unit unit;

        if (!gather(cutter, batch, &next, unit_pages(cutter, hot, batch->page_count - next), &unit,
                    err)) {
            return false;
        }
        if (!unit.page_count) {
            break;
        }
        store(cutter, &unit);
        if (!hot) {
            learn_from(cutter, &unit);
        }
        if (is_full(cutter, &unit, hot, batch->page_count - next) &&
            !close_block(cutter, batch, err)) {
            return false;
        }
    }
    return !cutter->block.unit_count || close_block(cutter, batch, err);
}
