/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/format/block.h"

#include "halite/base/util.h"
#include "halite/format/record.h"

DEFINE_AUTO(halite_block)

const char *halite_origin_name(enum halite_origin_kind kind)
{
    static const char *const names[HALITE_ORIGIN_KINDS] = {
        "access", "user", "kernel", "physical", "random",
    };

    return names[kind];
}

void halite_block_encode(const struct halite_block *block, struct halite_encoder *out)
{
    uint32_t previous = 0;

    halite_put_varint(out, block->codec);
    halite_put_varint(out, block->origin.kind);
    halite_put_varint(out, block->origin.id);
    halite_put_varint(out, block->unit_count);
    halite_put_varint(out, block->page_count);
    halite_put_varint(out, block->copy_count);
    for (uint32_t i = 0; i < block->page_count; i++) {
        halite_put_delta(out, &previous, block->pages[i]);
    }
    for (uint32_t i = 0; i < block->copy_count; i++) {
        halite_put_varint(out, block->copies[i].slot);
        halite_put_delta(out, &previous, block->copies[i].page);
    }
    for (uint32_t i = 0; i < block->unit_count; i++) {
        halite_put_varint(out, block->units[i].page_count);
        halite_put_counted(out, block->units[i].stored, block->units[i].stored_bytes);
    }
}

/* One allocation holds the block and its three tables. */
static struct halite_block *block_new(const struct halite_block *shape, struct halite_error *err)
{
    size_t bytes = sizeof(*shape) + shape->unit_count * sizeof(*shape->units) +
                   shape->copy_count * sizeof(*shape->copies) +
                   shape->page_count * sizeof(*shape->pages);
    struct halite_block *block = halite_alloc(1, bytes, err);

    if (block) {
        *block = *shape;
        block->units = (struct halite_unit *)(block + 1);
        block->copies = (struct halite_copy *)(block->units + block->unit_count);
        block->pages = (uint32_t *)(block->copies + block->copy_count);
    }
    return block;
}

static uint32_t get_page(struct halite_decoder *in, uint32_t *previous,
                         const struct halite_machine *machine)
{
    uint32_t page = halite_get_delta(in, previous);

    in->failed |= !halite_machine_block_of(machine, page);
    return page;
}

struct halite_block *halite_block_decode(const uint8_t *payload, size_t length,
                                         const struct halite_machine *machine,
                                         struct halite_error *err)
{
    struct halite_decoder in = { .at = payload, .left = length };
    struct halite_block shape = { 0 };
    uint32_t previous = 0, slot = 0;

    shape.codec = (enum halite_codec)halite_get_varint(&in, HALITE_COMPRESS_AUTO - 1);
    shape.origin.kind = (enum halite_origin_kind)halite_get_varint(&in, HALITE_ORIGIN_KINDS - 1);
    shape.origin.id = halite_get_varint(&in, UINT64_MAX);
    shape.unit_count = (uint32_t)halite_get_count(&in, HALITE_MAX_BLOCK_PAGES);
    shape.page_count = (uint32_t)halite_get_count(&in, HALITE_MAX_BLOCK_PAGES);
    shape.copy_count = (uint32_t)halite_get_count(&in, HALITE_MAX_BLOCK_COPIES);
    in.failed |= !shape.page_count;

    AUTO(halite_block) *block = block_new(&shape, err);

    if (!block) {
        return NULL;
    }
    for (uint32_t i = 0; i < block->page_count; i++) {
        block->pages[i] = get_page(&in, &previous, machine);
    }
    for (uint32_t i = 0; i < block->copy_count; i++) {
        block->copies[i].slot = (uint32_t)halite_get_varint(&in, block->page_count - 1);
        block->copies[i].page = get_page(&in, &previous, machine);
        in.failed |= i && block->copies[i].slot < block->copies[i - 1].slot;
    }
    for (uint32_t i = 0; i < block->unit_count; i++) {
        struct halite_unit *unit = &block->units[i];

        unit->first_slot = slot;
        unit->page_count = (uint32_t)halite_get_varint(&in, block->page_count - slot);
        unit->stored_bytes = (uint32_t)halite_get_count(&in, unit->page_count * HALITE_PAGE_BYTES);
        unit->stored = halite_get_bytes(&in, unit->stored_bytes);
        in.failed |= !unit->stored_bytes;
        slot += unit->page_count;
    }
    if (!halite_decoder_done(&in) || slot != block->page_count) {
        halite_error_set(err, HALITE_CORRUPT, "the block is malformed; " HALITE_DAMAGE_REMEDY);
        return NULL;
    }
    return TAKE(block);
}

void halite_block_free(struct halite_block *block)
{
    free(block);
}

const struct halite_unit *halite_block_find(const struct halite_block *block, uint32_t page,
                                            uint32_t *slot)
{
    const struct halite_unit *unit = block->units;

    for (*slot = 0; *slot < block->page_count && block->pages[*slot] != page;) {
        ++*slot;
    }
    for (uint32_t i = 0; *slot == block->page_count; i++) {
        if (i == block->copy_count) {
            return NULL;
        }
        if (block->copies[i].page == page) {
            *slot = block->copies[i].slot;
        }
    }
    while (*slot >= unit->first_slot + unit->page_count) {
        unit++;
    }
    return unit;
}
