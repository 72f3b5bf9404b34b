/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/format/extent-map.h"

#include "halite/base/util.h"

void halite_extent_map_free(struct halite_extent_map *extent_map)
{
    if (extent_map) {
        free(extent_map->runs);
        free(extent_map);
    }
}

void halite_extent_map_encode(const struct halite_extent_map *extent_map,
                              struct halite_encoder *out)
{
    uint64_t end = 0;

    halite_put_varint(out, extent_map->run_count);
    for (size_t i = 0; i < extent_map->run_count; i++) {
        halite_put_varint(out, extent_map->runs[i].offset - end);
        halite_put_varint(out, extent_map->runs[i].bytes);
        end = extent_map->runs[i].offset + extent_map->runs[i].bytes;
    }
}

bool halite_extent_map_decode(struct halite_decoder *in, uint64_t start, uint64_t end,
                              struct halite_extent_map *extent_map, struct halite_error *err)
{
    uint64_t offset = 0, position = start;

    extent_map->run_count = halite_get_count(in, in->left / 2);
    if (!(extent_map->runs = halite_alloc(extent_map->run_count, sizeof(*extent_map->runs), err))) {
        return false;
    }
    for (size_t i = 0; i < extent_map->run_count; i++) {
        uint64_t gap = halite_get_varint(in, INT64_MAX - offset);
        uint64_t bytes = halite_get_varint(in, INT64_MAX - offset - gap);

        in->failed |= !gap || !bytes;
        extent_map->runs[i] = (struct halite_stored_range){ offset + gap, bytes, position };
        offset += gap + bytes;
        position += bytes;
    }
    return (halite_decoder_done(in) || halite_fail_malformed(err, "list of kept blocks")) &&
           (position == end ||
            halite_fail(err, HALITE_CORRUPT,
                        "the partial image is cut short, or has grown; " HALITE_DAMAGE_REMEDY));
}

static int compare_with_run(const void *key, const void *element)
{
    uint64_t offset = *(const uint64_t *)key;
    const struct halite_stored_range *run = element;

    return offset < run->offset ? -1 : offset - run->offset >= run->bytes;
}

bool halite_extent_map_find(const struct halite_extent_map *extent_map,
                            const struct halite_block_info *record, uint64_t *position)
{
    const struct halite_stored_range *run = bsearch(
        &record->offset, extent_map->runs, extent_map->run_count, sizeof(*run), compare_with_run);

    if (!run || record->offset + record->bytes > run->offset + run->bytes) {
        return false;
    }
    *position = run->position + (record->offset - run->offset);
    return true;
}

bool halite_extent_map_is(const struct halite_extent_map *extent_map, const struct halite_id *id)
{
    return memcmp(extent_map->preamble.id, id->bytes, sizeof(id->bytes)) == 0;
}

bool halite_extent_map_serves(const struct halite_extent_map *extent_map,
                              const struct halite_block_refs *refs, uint32_t ancestor)
{
    bool serves = halite_extent_map_is(extent_map, &refs->ancestors[ancestor]);
    uint64_t position;

    for (uint32_t i = 0; serves && i < refs->count; i++) {
        serves = refs->items[i].ancestor != ancestor ||
                 halite_extent_map_find(extent_map, &refs->items[i].record, &position);
    }
    return serves;
}
