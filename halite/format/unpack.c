/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/format/unpack.h"

#include <string.h>

#include "halite/base/util.h"

struct halite_unpacker {
    struct halite_coder *coder;
    uint8_t *buffer; /* Room for the largest unit; only what is used becomes resident. */
};

struct halite_unpacker *halite_unpacker_new(struct halite_error *err)
{
    AUTO(halite_unpacker) *unpacker = halite_alloc(1, sizeof(*unpacker), err);

    if (!unpacker || !(unpacker->coder = halite_coder_new(err)) ||
        !(unpacker->buffer = halite_alloc_pages(HALITE_MAX_BLOCK_PAGES, err))) {
        return NULL;
    }
    return TAKE(unpacker);
}

void halite_unpacker_free(struct halite_unpacker *unpacker)
{
    if (unpacker) {
        halite_coder_free(unpacker->coder);
        halite_free_pages(unpacker->buffer, HALITE_MAX_BLOCK_PAGES);
        free(unpacker);
    }
}

/* Returns where the pages are: in `room`, unless they are stored as they are. */
static const uint8_t *expand(struct halite_unpacker *unpacker, const struct halite_block *block,
                             const struct halite_unit *unit, uint8_t *room,
                             struct halite_error *err)
{
    size_t bytes = unit->page_count * HALITE_PAGE_BYTES;

    if (unit->stored_bytes == bytes) {
        return unit->stored;
    }
    return halite_coder_decompress(unpacker->coder, block->codec, unit->stored, unit->stored_bytes,
                                   room, bytes, err)
               ? room
               : NULL;
}

bool halite_unpacker_expand_into(struct halite_unpacker *unpacker, const struct halite_block *block,
                                 uint8_t *pages, struct halite_error *err)
{
    for (uint32_t i = 0; i < block->unit_count; i++) {
        const struct halite_unit *unit = &block->units[i];
        uint8_t *room = pages + unit->first_slot * HALITE_PAGE_BYTES;
        const uint8_t *bytes = expand(unpacker, block, unit, room, err);

        if (!bytes) {
            return false;
        }
        if (bytes != room) {
            memcpy(room, bytes, unit->stored_bytes);
        }
    }
    return true;
}

const uint8_t *halite_unpacker_expand(struct halite_unpacker *unpacker,
                                      const struct halite_block *block,
                                      const struct halite_unit *unit, struct halite_error *err)
{
    return expand(unpacker, block, unit, unpacker->buffer, err);
}

bool halite_unit_deliver(const struct halite_block *block, const struct halite_unit *unit,
                         const uint8_t *bytes, const struct halite_installer *installer,
                         struct halite_error *err)
{
    const uint32_t *pages = block->pages + unit->first_slot;

    for (uint32_t start = 0, end; start < unit->page_count; start = end) {
        if (pages[start] == HALITE_NO_PAGE) {
            end = start + 1;
            continue;
        }
        end = start + (uint32_t)halite_page_run(pages + start, unit->page_count - start);
        if (!installer->put(installer->opaque, pages[start], end - start,
                            bytes + start * HALITE_PAGE_BYTES, err)) {
            return false;
        }
    }
    for (uint32_t i = 0; i < block->copy_count; i++) {
        uint32_t index = block->copies[i].slot - unit->first_slot;

        if (index < unit->page_count && !installer->put(installer->opaque, block->copies[i].page, 1,
                                                        bytes + index * HALITE_PAGE_BYTES, err)) {
            return false;
        }
    }
    return true;
}

bool halite_unpacker_run(struct halite_unpacker *unpacker, const struct halite_block *block,
                         const struct halite_installer *installer, struct halite_error *err)
{
    for (uint32_t i = 0; i < block->unit_count; i++) {
        const uint8_t *bytes = halite_unpacker_expand(unpacker, block, &block->units[i], err);

        if (!bytes || !halite_unit_deliver(block, &block->units[i], bytes, installer, err)) {
            return false;
        }
    }
    return true;
}
