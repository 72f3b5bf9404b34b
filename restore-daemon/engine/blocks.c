/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/engine/blocks.h"

#include "halite/base/util.h"
#include "halite/host/huge.h"

/*
 * While recording, a fault places one memory block. The block cache spares the next a
 * decompression. Between these it has room for half of what is stored, so that even with the
 * guest's own copy it takes no more than the restore will in the end.
 */
#define MIN_BLOCK_CACHE_PAGES (64 * MIB / HALITE_PAGE_BYTES)
#define MAX_BLOCK_CACHE_PAGES (GIB / HALITE_PAGE_BYTES)

struct halite_blocks *halite_blocks_new(const struct halite_image_info *info, bool packs,
                                        struct halite_error *err)
{
    AUTO_FREE struct halite_blocks *blocks = halite_alloc(1, sizeof(*blocks), err);

    if (!blocks ||
        !(blocks->slots = halite_alloc(info->block_count, sizeof(*blocks->slots), err))) {
        return NULL;
    }
    blocks->info = info;
    for (size_t i = 0; i < HALITE_BLOCK_STATES; i++) {
        TAILQ_INIT(&blocks->by_state[i]);
    }
    for (uint32_t i = 0; i < info->block_count; i++) {
        blocks->hot_left += halite_blocks_is_hot(blocks, i);
    }
    blocks->stored_pages = halite_image_stored_pages(info);
    blocks->block_cache_pages =
        MIN(MAX(blocks->stored_pages / 2, MIN_BLOCK_CACHE_PAGES), MAX_BLOCK_CACHE_PAGES);
    blocks->packed = packs ? halite_packed_new(info, IGNORE_ERROR) : NULL;
    return TAKE(blocks);
}

bool halite_blocks_is_hot(const struct halite_blocks *blocks, uint32_t block)
{
    return blocks->info->blocks[block].origin.kind == HALITE_ORIGIN_ACCESS;
}

bool halite_blocks_are_done(const struct halite_blocks *blocks)
{
    return blocks->stats.installed_blocks == blocks->info->block_count;
}

void halite_blocks_skip_hot(struct halite_blocks *blocks)
{
    for (uint32_t i = 0; i < blocks->info->block_count; i++) {
        if (halite_blocks_is_hot(blocks, i)) {
            blocks->stats.read_bytes += blocks->info->blocks[i].bytes;
            halite_blocks_move(blocks, i, HALITE_BLOCK_DONE);
        }
    }
}

static void release_read(struct halite_blocks *blocks, struct halite_read *read)
{
    if (read && !--read->references) {
        blocks->buffered_bytes -= read->length;
        free(read);
    }
}

static void free_block_cache_if_empty(struct halite_blocks *blocks)
{
    if (!blocks->expanded_count) {
        halite_frames_unmap(TAKE(blocks->block_cache),
                            blocks->block_cache_pages * HALITE_PAGE_BYTES);
        blocks->block_cache_used_pages = 0;
    }
}

static void drop_loaded(struct halite_blocks *blocks, struct halite_slot *slot)
{
    if (slot->loaded && slot->loaded->pages) {
        blocks->expanded_count--;
        free_block_cache_if_empty(blocks);
    }
    halite_loaded_block_free(TAKE(slot->loaded));
    release_read(blocks, TAKE(slot->read));
}

static void forget_failure(struct halite_blocks *blocks, struct halite_slot *slot)
{
    blocks->stats.lost_blocks -= slot->failure && slot->failure->is_lost;
    free(TAKE(slot->failure));
}

void halite_blocks_free(struct halite_blocks *blocks)
{
    if (!blocks) {
        return;
    }
    for (uint32_t i = 0; i < blocks->info->block_count; i++) {
        drop_loaded(blocks, &blocks->slots[i]);
        forget_failure(blocks, &blocks->slots[i]);
    }
    halite_packed_free(blocks->packed);
    free(blocks->slots);
    free(blocks);
}

uint32_t halite_blocks_first(const struct halite_blocks *blocks, enum halite_block_state state)
{
    const struct halite_slot *slot = TAILQ_FIRST(&blocks->by_state[state]);

    return slot ? (uint32_t)(slot - blocks->slots) : HALITE_NO_BLOCK;
}

void halite_blocks_move(struct halite_blocks *blocks, uint32_t block, enum halite_block_state state)
{
    const struct halite_block_info *info = &blocks->info->blocks[block];
    struct halite_slot *slot = &blocks->slots[block];

    if (slot->state != HALITE_BLOCK_ABSENT) {
        TAILQ_REMOVE(&blocks->by_state[slot->state], slot, link);
    }
    slot->state = (uint8_t)state;
    if (state != HALITE_BLOCK_ABSENT) {
        TAILQ_INSERT_TAIL(&blocks->by_state[state], slot, link);
    }
    switch (state) {
    case HALITE_BLOCK_PACKED:
    case HALITE_BLOCK_SHELVED:
        release_read(blocks, TAKE(slot->read));
        forget_failure(blocks, slot);
        break;
    case HALITE_BLOCK_DONE:
        blocks->hot_left -= halite_blocks_is_hot(blocks, block);
        blocks->stats.installed_blocks++;
        blocks->stats.installed_pages += halite_block_info_pages(info);
        forget_failure(blocks, slot);
        drop_loaded(blocks, slot);
        if (slot->is_held) {
            halite_packed_drop(blocks->packed, block);
            slot->is_held = false;
            blocks->held_count--;
        }
        break;
    case HALITE_BLOCK_ABSENT:
    case HALITE_BLOCK_FAILED:
        if (!slot->is_held) {
            drop_loaded(blocks, slot);
        }
        break;
    default:
        break;
    }
}

void halite_blocks_move_all(struct halite_blocks *blocks, enum halite_block_state from,
                            enum halite_block_state to)
{
    for (uint32_t block; (block = halite_blocks_first(blocks, from)) != HALITE_NO_BLOCK;) {
        halite_blocks_move(blocks, block, to);
    }
}

void halite_blocks_move_first(struct halite_blocks *blocks, uint32_t block,
                              enum halite_block_state state)
{
    struct halite_slot *slot = &blocks->slots[block];

    halite_blocks_move(blocks, block, state);
    TAILQ_REMOVE(&blocks->by_state[state], slot, link);
    TAILQ_INSERT_HEAD(&blocks->by_state[state], slot, link);
}

bool halite_blocks_arrive(struct halite_blocks *blocks, uint32_t first, uint32_t end,
                          struct halite_read *read, bool urgent, struct halite_error *err)
{
    uint32_t block = first;

    read->references = 1;
    blocks->buffered_bytes += read->length;
    for (; block < end; block++) {
        const struct halite_block_info *info = &blocks->info->blocks[block];
        struct halite_slot *slot = &blocks->slots[block];
        bool hot = halite_blocks_is_hot(blocks, block);

        if (!(slot->loaded = halite_alloc(1, sizeof(*slot->loaded), err))) {
            break;
        }
        slot->loaded->number = block;
        slot->loaded->record = read->bytes + (info->offset - read->offset);
        slot->read = read;
        read->references++;
        blocks->stats.read_bytes += slot->was_read ? 0 : info->bytes;
        slot->was_read = true;
        /* A read that works ends a read error. Damage ends only when the bytes prove good. */
        if (slot->failure && slot->failure->limit_ms) {
            forget_failure(blocks, slot);
        }
        halite_blocks_move(blocks, block, urgent || hot ? HALITE_BLOCK_URGENT : HALITE_BLOCK_COLD);
    }
    release_read(blocks, read);
    return block == end;
}

bool halite_blocks_shelve(struct halite_blocks *blocks, uint32_t block,
                          struct halite_placer *placer, struct halite_error *err)
{
    struct halite_loaded_block *loaded = blocks->slots[block].loaded;

    /* Only the record of a borrowed block tells how many pages it hides. */
    if (blocks->block_cache_used_pages + HALITE_MAX_BLOCK_PAGES > blocks->block_cache_pages) {
        halite_blocks_move_all(blocks, HALITE_BLOCK_SHELVED, HALITE_BLOCK_ABSENT);
    }
    while (!blocks->block_cache && !(blocks->block_cache = halite_frames_map(
                                         blocks->block_cache_pages * HALITE_PAGE_BYTES, err))) {
        if (blocks->block_cache_pages / 2 < HALITE_MAX_BLOCK_PAGES) {
            return false;
        }
        blocks->block_cache_pages /= 2;
    }
    if (!halite_loaded_block_expand(
            loaded, placer,
            blocks->block_cache + blocks->block_cache_used_pages * HALITE_PAGE_BYTES, err)) {
        free_block_cache_if_empty(blocks);
        return false;
    }
    blocks->block_cache_used_pages += loaded->block->page_count;
    blocks->expanded_count++;
    halite_blocks_move(blocks, block, HALITE_BLOCK_SHELVED);
    return true;
}

void halite_blocks_pack(struct halite_blocks *blocks, uint32_t block)
{
    struct halite_slot *slot = &blocks->slots[block];

    halite_packed_put(blocks->packed, block, slot->loaded->record);
    slot->loaded->record = halite_packed_record(blocks->packed, block);
    slot->is_held = true;
    blocks->held_count++;
    halite_blocks_move(blocks, block, HALITE_BLOCK_PACKED);
}

uint64_t halite_blocks_packed_pages(const struct halite_blocks *blocks)
{
    return blocks->packed ? halite_packed_page_count(blocks->packed) : 0;
}

void halite_blocks_discard_page(struct halite_blocks *blocks, uint32_t block)
{
    struct halite_slot *slot = &blocks->slots[block];

    if (++slot->discarded_pages == halite_block_info_pages(&blocks->info->blocks[block]) &&
        slot->state == HALITE_BLOCK_PACKED) {
        halite_blocks_move(blocks, block, HALITE_BLOCK_DONE);
    }
}

bool halite_blocks_fail(struct halite_blocks *blocks, uint32_t block,
                        const struct halite_error *cause, uint32_t limit_ms,
                        struct halite_error *err)
{
    struct halite_slot *slot = &blocks->slots[block];
    bool was_lost = slot->failure && slot->failure->is_lost;

    if (!halite_failure_note(&slot->failure, cause, limit_ms, err)) {
        return false;
    }
    if (slot->failure->is_lost) {
        blocks->stats.lost_blocks += !was_lost;
        blocks->latest_loss = *cause;
    }
    /* One that may be innocent does not queue behind those that have been failing for long. */
    if (limit_ms == HALITE_NO_LIMIT) {
        halite_blocks_move_first(blocks, block, HALITE_BLOCK_FAILED);
    } else {
        halite_blocks_move(blocks, block, HALITE_BLOCK_FAILED);
    }
    return true;
}
