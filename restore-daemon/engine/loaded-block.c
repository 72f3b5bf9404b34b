/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/engine/loaded-block.h"

#include "halite/base/util.h"

void halite_loaded_block_free(struct halite_loaded_block *loaded)
{
    if (loaded) {
        halite_block_free(loaded->block);
        free(loaded);
    }
}

static bool is_placed(const struct halite_loaded_block *loaded, size_t unit)
{
    return loaded->placed[unit / 64] >> (unit % 64) & 1;
}

/* Returns its block. If that had to be decoded, *own is for the caller to free. */
static const struct halite_block *open_loaded(const struct halite_loaded_block *loaded,
                                              struct halite_placer *placer,
                                              struct halite_block **own, struct halite_error *err)
{
    if (loaded->block) {
        return loaded->block;
    }
    *own = halite_reader_decode(placer->placement->reader, loaded->number, loaded->record, err);
    return *own;
}

static const uint8_t *unit_pages(const struct halite_loaded_block *loaded,
                                 struct halite_placer *placer, const struct halite_block *block,
                                 const struct halite_unit *unit, struct halite_error *err)
{
    if (loaded->pages) {
        return loaded->pages + unit->first_slot * HALITE_PAGE_BYTES;
    }
    if (placer->pages && placer->block == loaded->number &&
        placer->first_slot == unit->first_slot) {
        return placer->pages;
    }
    const uint8_t *bytes = halite_unpacker_expand(placer->unpacker, block, unit, err);

    placer->pages = bytes == unit->stored ? NULL : bytes;
    placer->block = loaded->number;
    placer->first_slot = unit->first_slot;
    placer->placement->unpacked_units++;
    if (!bytes) {
        halite_error_prefix(err, "block %u", loaded->number);
    }
    return bytes;
}

static bool place_unit(struct halite_loaded_block *loaded, const struct halite_installer *installer,
                       const struct halite_block *block, size_t unit, const uint8_t *bytes,
                       struct halite_error *err)
{
    if (!halite_unit_deliver(block, &block->units[unit], bytes, installer, err)) {
        return halite_fail_prefix(err, "block %u", loaded->number);
    }
    loaded->placed[unit / 64] |= UINT64_C(1) << (unit % 64);
    return true;
}

bool halite_loaded_block_expand(struct halite_loaded_block *loaded, struct halite_placer *placer,
                                uint8_t *room, struct halite_error *err)
{
    AUTO(halite_block) *block =
        halite_reader_decode(placer->placement->reader, loaded->number, loaded->record, err);

    if (!block) {
        return false;
    }
    placer->placement->unpacked_units += block->unit_count;
    if (!halite_unpacker_expand_into(placer->unpacker, block, room, err)) {
        return halite_fail_prefix(err, "block %u", loaded->number);
    }
    loaded->block = TAKE(block);
    loaded->pages = room;
    return true;
}

bool halite_loaded_block_place(struct halite_loaded_block *loaded, struct halite_placer *placer,
                               struct halite_error *err)
{
    AUTO(halite_block) *own = NULL;
    const struct halite_block *block = open_loaded(loaded, placer, &own, err);
    const struct halite_placement *placement = placer->placement;
    const struct halite_installer *installer =
        loaded->is_cold ? &placement->cold_installer : &placement->installer;

    for (uint32_t i = 0; block && i < block->unit_count; i++) {
        if (is_placed(loaded, i)) {
            continue;
        }
        const uint8_t *bytes = unit_pages(loaded, placer, block, &block->units[i], err);

        if (!bytes || !place_unit(loaded, installer, block, i, bytes, err)) {
            return false;
        }
    }
    return block;
}

struct clip {
    const struct halite_installer *inner;
    struct halite_extent wanted;
};

static bool put_wanted(void *opaque, uint32_t page, uint32_t count, const uint8_t *bytes,
                       struct halite_error *err)
{
    const struct clip *clip = opaque;
    uint32_t first = MAX(page, clip->wanted.first_page);
    uint32_t end = MIN(page + count, clip->wanted.first_page + clip->wanted.page_count);

    return first >= end || clip->inner->put(clip->inner->opaque, first, end - first,
                                            bytes + (first - page) * HALITE_PAGE_BYTES, err);
}

bool halite_loaded_block_answer(struct halite_loaded_block *loaded, struct halite_placer *placer,
                                uint32_t page, struct halite_extent wanted, bool whole_unit,
                                struct halite_answer *answer, struct halite_error *err)
{
    AUTO(halite_block) *own = NULL;
    const struct halite_block *block = open_loaded(loaded, placer, &own, err);
    struct clip clip = { &placer->placement->installer, wanted };
    uint32_t slot;

    if (!block) {
        return false;
    }
    const struct halite_unit *unit = halite_block_find(block, page, &slot);

    if (!unit) {
        return halite_fail_malformed(err, "page map");
    }
    size_t index = (size_t)(unit - block->units);
    const uint8_t *bytes = NULL;

    if (!is_placed(loaded, index) &&
        (!(bytes = unit_pages(loaded, placer, block, unit, err)) ||
         !halite_unit_deliver(block, unit, bytes, &(struct halite_installer){ put_wanted, &clip },
                              err))) {
        return false;
    }
    *answer = (struct halite_answer){ .woken_us = halite_now_us(), .is_whole = true };
    if (bytes && whole_unit &&
        !place_unit(loaded, &placer->placement->installer, block, index, bytes, err)) {
        return false;
    }
    for (uint32_t i = 0; i < block->unit_count; i++) {
        answer->is_whole &= is_placed(loaded, i);
    }
    return true;
}
