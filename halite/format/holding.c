/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/format/holding.h"

#include "halite/base/util.h"

void halite_holding_free(struct halite_holding *holding)
{
    if (holding) {
        free(holding->runs);
        free(holding);
    }
}

void halite_holding_encode(const struct halite_holding *holding, struct halite_encoder *out)
{
    uint64_t end = 0;

    halite_put_varint(out, holding->run_count);
    for (size_t i = 0; i < holding->run_count; i++) {
        halite_put_varint(out, holding->runs[i].offset - end);
        halite_put_varint(out, holding->runs[i].bytes);
        end = holding->runs[i].offset + holding->runs[i].bytes;
    }
}

bool halite_holding_decode(struct halite_decoder *in, uint64_t start, uint64_t end,
                           struct halite_holding *holding, struct halite_error *err)
{
    uint64_t offset = 0, position = start;

    holding->run_count = halite_get_count(in, in->left / 2);
    if (!(holding->runs = halite_alloc(holding->run_count, sizeof(*holding->runs), err))) {
        return false;
    }
    for (size_t i = 0; i < holding->run_count; i++) {
        uint64_t gap = halite_get_varint(in, INT64_MAX - offset);
        uint64_t bytes = halite_get_varint(in, INT64_MAX - offset - gap);

        in->failed |= !gap || !bytes;
        holding->runs[i] = (struct halite_run){ offset + gap, bytes, position };
        offset += gap + bytes;
        position += bytes;
    }
    return (halite_decoder_done(in) || halite_fail_malformed(err, "list of kept blocks")) &&
           (position == end ||
            halite_fail(err, HALITE_CORRUPT,
                        "the remnant is cut short, or has grown; " HALITE_DAMAGE_REMEDY));
}

static int compare_with_run(const void *key, const void *element)
{
    uint64_t offset = *(const uint64_t *)key;
    const struct halite_run *run = element;

    return offset < run->offset ? -1 : offset - run->offset >= run->bytes;
}

bool halite_holding_find(const struct halite_holding *holding,
                         const struct halite_block_info *record, uint64_t *position)
{
    const struct halite_run *run =
        bsearch(&record->offset, holding->runs, holding->run_count, sizeof(*run), compare_with_run);

    if (!run || record->offset + record->bytes > run->offset + run->bytes) {
        return false;
    }
    *position = run->position + (record->offset - run->offset);
    return true;
}

bool halite_holding_is(const struct halite_holding *holding, const struct halite_id *id)
{
    return memcmp(holding->preamble.id, id->bytes, sizeof(id->bytes)) == 0;
}

bool halite_holding_serves(const struct halite_holding *holding, const struct halite_loans *loans,
                           uint32_t ancestor)
{
    bool serves = halite_holding_is(holding, &loans->ancestors[ancestor]);
    uint64_t position;

    for (uint32_t i = 0; serves && i < loans->count; i++) {
        serves = loans->items[i].ancestor != ancestor ||
                 halite_holding_find(holding, &loans->items[i].record, &position);
    }
    return serves;
}
