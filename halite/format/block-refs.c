/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/format/block-refs.h"

#include "halite/base/util.h"

#define BLOCK_REF_FIELDS 9u

struct halite_hidden halite_block_ref_hidden(const struct halite_block_refs *block_refs,
                                             const struct halite_block_ref *block_ref)
{
    return (struct halite_hidden){ block_ref->hidden_count
                                       ? block_refs->hidden + block_ref->first_hidden
                                       : NULL,
                                   block_ref->hidden_count };
}

void halite_block_refs_encode(const struct halite_block_refs *block_refs,
                              struct halite_encoder *out)
{
    halite_put_varint(out, block_refs->ancestor_count);
    halite_put_bytes(out, block_refs->ancestors,
                     block_refs->ancestor_count * sizeof(*block_refs->ancestors));
    halite_put_varint(out, block_refs->count);
    for (uint32_t i = 0; i < block_refs->count; i++) {
        const struct halite_block_ref *block_ref = &block_refs->items[i];
        struct halite_hidden hidden = halite_block_ref_hidden(block_refs, block_ref);

        halite_put_varint(out, block_ref->ancestor);
        halite_put_varint(out, block_ref->record.offset);
        halite_block_info_encode(&block_ref->record, out);
        halite_put_varint(out, hidden.count);
        for (uint32_t j = 0; j < hidden.count; j++) {
            halite_put_varint(out, hidden.pages[j] - (j ? hidden.pages[j - 1] + 1 : 0));
        }
    }
}

static void get_ancestors(struct halite_decoder *in, struct halite_block_refs *block_refs)
{
    size_t count = halite_get_count(in, HALITE_MAX_ANCESTORS);
    const uint8_t *ids = halite_get_bytes(in, count * sizeof(*block_refs->ancestors));

    if (ids) {
        memcpy(block_refs->ancestors, ids, count * sizeof(*block_refs->ancestors));
        block_refs->ancestor_count = (uint32_t)count;
    }
    in->failed |= !count;
    for (uint32_t i = 0; i < block_refs->ancestor_count; i++) {
        for (uint32_t j = 0; j < i; j++) {
            in->failed |= !memcmp(&block_refs->ancestors[i], &block_refs->ancestors[j],
                                  HALITE_IMAGE_ID_BYTES);
        }
    }
}

bool halite_block_refs_decode(struct halite_decoder *in, struct halite_block_refs *block_refs,
                              struct halite_error *err)
{
    size_t capacity = 0;

    get_ancestors(in, block_refs);
    block_refs->count = (uint32_t)halite_get_count(in, in->left / BLOCK_REF_FIELDS);
    in->failed |= !block_refs->count;
    if (!(block_refs->items = halite_alloc(block_refs->count, sizeof(*block_refs->items), err))) {
        return false;
    }
    for (uint32_t i = 0; i < block_refs->count && !in->failed; i++) {
        struct halite_block_ref *block_ref = &block_refs->items[i];

        block_ref->ancestor = (uint32_t)halite_get_varint(in, block_refs->ancestor_count - 1);
        uint64_t offset = halite_get_varint(in, INT64_MAX);

        block_ref->record = halite_block_info_decode(in, &offset);
        in->failed |= !block_ref->record.page_count;
        block_ref->first_hidden = block_refs->hidden_count;
        block_ref->hidden_count =
            (uint32_t)halite_get_count(in, halite_block_ref_live_pages(block_ref) - 1);
        if (!halite_grow(&block_refs->hidden, &capacity,
                         block_refs->hidden_count + block_ref->hidden_count,
                         sizeof(*block_refs->hidden), err)) {
            return false;
        }
        for (uint64_t j = 0, page = 0; j < block_ref->hidden_count; j++, page++) {
            page += halite_get_varint(in, HALITE_MAX_PAGES);
            in->failed |= page >= HALITE_MAX_PAGES;
            block_refs->hidden[block_refs->hidden_count++] = (uint32_t)page;
        }
    }
    return true;
}

void halite_block_refs_clear(struct halite_block_refs *block_refs)
{
    free(block_refs->items);
    free(block_refs->hidden);
    *block_refs = (struct halite_block_refs){ 0 };
}
