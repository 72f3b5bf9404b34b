/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/format/block-refs.h"

#include "halite/base/util.h"

#define BLOCK_REF_FIELDS 9u

struct halite_hidden halite_block_ref_hidden(const struct halite_block_refs *refs,
                                             const struct halite_block_ref *ref)
{
    return (struct halite_hidden){ ref->hidden_count ? refs->hidden + ref->first_hidden : NULL,
                                   ref->hidden_count };
}

void halite_block_refs_encode(const struct halite_block_refs *refs, struct halite_encoder *out)
{
    halite_put_varint(out, refs->ancestor_count);
    halite_put_bytes(out, refs->ancestors, refs->ancestor_count * sizeof(*refs->ancestors));
    halite_put_varint(out, refs->count);
    for (uint32_t i = 0; i < refs->count; i++) {
        const struct halite_block_ref *ref = &refs->items[i];
        struct halite_hidden hidden = halite_block_ref_hidden(refs, ref);

        halite_put_varint(out, ref->ancestor);
        halite_put_varint(out, ref->record.offset);
        halite_block_info_encode(&ref->record, out);
        halite_put_varint(out, hidden.count);
        for (uint32_t j = 0; j < hidden.count; j++) {
            halite_put_varint(out, hidden.pages[j] - (j ? hidden.pages[j - 1] + 1 : 0));
        }
    }
    if (refs->has_template_key) {
        halite_put_bytes(out, &refs->template_key, sizeof(refs->template_key));
    }
}

static void get_ancestors(struct halite_decoder *in, struct halite_block_refs *refs)
{
    size_t count = halite_get_count(in, HALITE_MAX_ANCESTORS);
    const uint8_t *ids = halite_get_bytes(in, count * sizeof(*refs->ancestors));

    if (ids) {
        memcpy(refs->ancestors, ids, count * sizeof(*refs->ancestors));
        refs->ancestor_count = (uint32_t)count;
    }
    in->failed |= !count;
    for (uint32_t i = 0; i < refs->ancestor_count; i++) {
        for (uint32_t j = 0; j < i; j++) {
            in->failed |= !memcmp(&refs->ancestors[i], &refs->ancestors[j], HALITE_IMAGE_ID_BYTES);
        }
    }
}

bool halite_block_refs_decode(struct halite_decoder *in, bool has_template_key,
                              struct halite_block_refs *refs, struct halite_error *err)
{
    size_t capacity = 0;

    get_ancestors(in, refs);
    refs->count = (uint32_t)halite_get_count(in, in->left / BLOCK_REF_FIELDS);
    in->failed |= !refs->count;
    if (!(refs->items = halite_alloc(refs->count, sizeof(*refs->items), err))) {
        return false;
    }
    for (uint32_t i = 0; i < refs->count && !in->failed; i++) {
        struct halite_block_ref *ref = &refs->items[i];

        ref->ancestor = (uint32_t)halite_get_varint(in, refs->ancestor_count - 1);
        uint64_t offset = halite_get_varint(in, INT64_MAX);

        ref->record = halite_block_info_decode(in, &offset);
        in->failed |= !ref->record.page_count;
        ref->first_hidden = refs->hidden_count;
        ref->hidden_count = (uint32_t)halite_get_count(in, halite_block_ref_live_pages(ref) - 1);
        if (!halite_grow(&refs->hidden, &capacity, refs->hidden_count + ref->hidden_count,
                         sizeof(*refs->hidden), err)) {
            return false;
        }
        for (uint64_t j = 0, page = 0; j < ref->hidden_count; j++, page++) {
            page += halite_get_varint(in, HALITE_MAX_PAGES);
            in->failed |= page >= HALITE_MAX_PAGES;
            refs->hidden[refs->hidden_count++] = (uint32_t)page;
        }
    }
    const uint8_t *key = has_template_key ? halite_get_bytes(in, sizeof(refs->template_key)) : NULL;

    if (key) {
        memcpy(&refs->template_key, key, sizeof(refs->template_key));
        refs->has_template_key = true;
    }
    return true;
}

void halite_block_refs_clear(struct halite_block_refs *refs)
{
    free(refs->items);
    free(refs->hidden);
    *refs = (struct halite_block_refs){ 0 };
}
