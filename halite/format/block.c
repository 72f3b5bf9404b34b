/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/format/block.h"

#include "halite/base/util.h"
#include "halite/format/record.h"

int halite_page_compare(const void *a, const void *b)
{
    uint32_t left = *(const uint32_t *)a, right = *(const uint32_t *)b;

    return (left > right) - (left < right);
}

const char *halite_origin_name(enum halite_origin_kind kind)
{
    static const char *const names[HALITE_ORIGIN_KINDS] = {
        "access", "user", "kernel", "physical", "random",
    };

    return names[kind];
}

void halite_block_info_encode(const struct halite_block_info *info, struct halite_encoder *out)
{
    halite_put_varint(out, info->bytes);
    halite_put_varint(out, info->page_count);
    halite_put_varint(out, info->copy_count);
    halite_put_varint(out, info->codec);
    halite_put_varint(out, info->origin.kind);
    halite_put_varint(out, info->origin.id);
}

struct halite_block_info halite_block_info_decode(struct halite_decoder *in, uint64_t *offset)
{
    struct halite_block_info info = { .offset = *offset };

    info.bytes = halite_get_record_bytes(in, HALITE_RECORD_BLOCK, offset);
    info.page_count = (uint32_t)halite_get_varint(in, HALITE_MAX_BLOCK_PAGES);
    info.copy_count = (uint32_t)halite_get_varint(in, HALITE_MAX_BLOCK_COPIES);
    info.codec = (enum halite_codec)halite_get_varint(in, HALITE_COMPRESS_AUTO - 1);
    info.origin.kind = (enum halite_origin_kind)halite_get_varint(in, HALITE_ORIGIN_KINDS - 1);
    info.origin.id = halite_get_varint(in, UINT64_MAX);
    return info;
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

/* Returns whether it hid as many as it was to. */
static bool get_pages(struct halite_decoder *in, struct halite_block *block,
                      const struct halite_machine *machine, struct halite_hidden hidden)
{
    uint32_t previous = 0, hidden_count = 0, count = halite_block_pages(block);

    block->copy_count = 0;
    for (uint32_t i = 0, last_slot = 0; i < count; i++) {
        bool is_copy = i >= block->page_count;
        uint32_t slot = is_copy ? (uint32_t)halite_get_varint(in, block->page_count - 1) : 0;
        uint32_t page = halite_get_delta(in, &previous);
        bool is_hidden = hidden.count && bsearch(&page, hidden.pages, hidden.count, sizeof(page),
                                                 halite_page_compare);

        in->failed |= slot < last_slot || !(is_hidden || halite_machine_block_of(machine, page));
        last_slot = slot;
        hidden_count += is_hidden;
        if (!is_copy) {
            block->pages[i] = is_hidden ? HALITE_NO_PAGE : page;
        } else if (!is_hidden) {
            block->copies[block->copy_count++] = (struct halite_copy){ slot, page };
        }
    }
    return hidden_count == hidden.count;
}

struct halite_block *halite_block_decode(struct halite_decoder payload,
                                         const struct halite_machine *machine,
                                         const struct halite_block_info *expected,
                                         struct halite_hidden hidden, struct halite_error *err)
{
    struct halite_decoder in = payload;
    struct halite_block shape = { 0 };
    uint32_t slot = 0;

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
    bool hid_all = get_pages(&in, block, machine, hidden);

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
        return halite_fail_null(err, HALITE_CORRUPT,
                                "the block is malformed; " HALITE_DAMAGE_REMEDY);
    }
    if (!hid_all || (expected && (shape.page_count != expected->page_count ||
                                  shape.copy_count != expected->copy_count))) {
        (void)halite_fail_malformed(err, "directory");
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
