/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/read/ancestors.h"

#include "halite/base/util.h"

bool halite_source_read_preamble(struct halite_source *source, struct halite_preamble *preamble,
                                 struct halite_error *err)
{
    uint8_t raw[HALITE_PREAMBLE_BYTES];
    size_t length;

    return halite_source_read_up_to(source, raw, sizeof(raw), 0, &length, err) &&
           halite_preamble_decode(raw, length, preamble, err);
}

bool halite_source_is_incremental(struct halite_source *source)
{
    struct halite_preamble preamble;
    struct halite_error ignored; /* Whoever reads the image will meet it. */

    return halite_source_read_preamble(source, &preamble, &ignored) &&
           preamble.required_features == HALITE_FEATURE_ANCESTORS;
}

static bool read_runs(struct halite_source *source, struct halite_extent_map *extent_map,
                      struct halite_error *err)
{
    uint8_t header[HALITE_RECORD_HEADER_BYTES];
    struct halite_record record;
    struct halite_decoder payload;

    if (!halite_source_read(source, header, sizeof(header), HALITE_PREAMBLE_BYTES, err) ||
        !halite_record_decode(header, &extent_map->preamble, HALITE_PREAMBLE_BYTES, &record, err)) {
        return false;
    }
    size_t bytes = sizeof(header) + record.length;

    if (record.offset + bytes > source->bytes) {
        return halite_fail_cut(err);
    }
    AUTO_FREE uint8_t *raw = halite_alloc(bytes, 1, err);

    return raw && halite_source_read(source, raw, bytes, record.offset, err) &&
           halite_record_open(raw, bytes, HALITE_RECORD_KEPT, &extent_map->preamble, record.offset,
                              &payload, err) &&
           halite_extent_map_decode(&payload, record.offset + bytes, source->bytes, extent_map,
                                    err);
}

struct halite_extent_map *halite_extent_map_read(struct halite_source *source,
                                                 struct halite_error *err)
{
    AUTO(halite_extent_map) *extent_map = halite_alloc(1, sizeof(*extent_map), err);

    if (!extent_map || !halite_source_read_preamble(source, &extent_map->preamble, err)) {
        return NULL;
    }
    if (extent_map->preamble.required_features == HALITE_FEATURE_PARTIAL_IMAGE) {
        return read_runs(source, extent_map, err) ? TAKE(extent_map) : NULL;
    }
    if (!(extent_map->runs = halite_alloc(1, sizeof(*extent_map->runs), err))) {
        return NULL;
    }
    extent_map->runs[0].bytes = source->bytes;
    extent_map->run_count = !extent_map->preamble.is_index_only;
    return TAKE(extent_map);
}

/* By ancestor. The sources are borrowed. */
struct choice {
    struct halite_source *sources[HALITE_MAX_ANCESTORS];
    struct halite_extent_map *extent_maps[HALITE_MAX_ANCESTORS];
};

static void choice_clear(struct choice *choice)
{
    for (size_t i = 0; i < HALITE_MAX_ANCESTORS; i++) {
        halite_extent_map_free(choice->extent_maps[i]);
    }
}

static bool choose(struct choice *choice, const struct halite_block_refs *refs,
                   struct halite_source *const *sources, size_t count, struct halite_error *err)
{
    for (size_t i = 0; i < count; i++) {
        AUTO(halite_extent_map) *extent_map = halite_extent_map_read(sources[i], err);

        if (!extent_map) {
            return halite_fail_prefix(err, "an ancestor");
        }
        for (uint32_t ancestor = 0; extent_map && ancestor < refs->ancestor_count; ancestor++) {
            if (!choice->extent_maps[ancestor] &&
                halite_extent_map_serves(extent_map, refs, ancestor)) {
                choice->sources[ancestor] = sources[i];
                choice->extent_maps[ancestor] = TAKE(extent_map);
            }
        }
    }
    for (uint32_t ancestor = 0; ancestor < refs->ancestor_count; ancestor++) {
        char id[HALITE_ID_TEXT_BYTES];

        if (!choice->extent_maps[ancestor]) {
            halite_id_format(refs->ancestors[ancestor].bytes, id);
            return halite_fail(err, HALITE_CORRUPT,
                               "the image's ancestor %s is missing, or lacks blocks; use a "
                               "complete copy of it",
                               id);
        }
    }
    return true;
}

bool halite_ancestors_attach(struct halite_reader *reader, struct halite_source *const *sources,
                             size_t count, struct halite_error *err)
{
    const struct halite_block_refs *refs = halite_reader_info(reader)->refs;
    struct halite_source *source = halite_reader_source(reader);
    __attribute__((cleanup(choice_clear))) struct choice choice = { 0 };
    struct halite_annex *annex = &source->annex;

    if (!refs->count) {
        return true;
    }
    if (!choose(&choice, refs, sources, count, err) ||
        !(annex->spans = halite_alloc(refs->count, sizeof(*annex->spans), err))) {
        return false;
    }
    for (uint32_t i = 0; i < refs->ancestor_count; i++) {
        annex->ancestors[annex->ancestor_count++] = halite_source_ref(choice.sources[i]);
        source->is_file &= choice.sources[i]->is_file;
    }
    for (uint32_t i = 0; i < refs->count; i++) {
        const struct halite_block_ref *ref = &refs->items[i];
        struct halite_span span = { source->bytes, ref->record.bytes, choice.sources[ref->ancestor],
                                    0 };
        struct halite_span *last = i ? &annex->spans[annex->span_count - 1] : NULL;

        halite_extent_map_find(choice.extent_maps[ref->ancestor], &ref->record, &span.position);
        if (last && last->source == span.source && last->position + last->bytes == span.position) {
            last->bytes += span.bytes;
        } else {
            annex->spans[annex->span_count++] = span;
        }
        source->bytes += span.bytes;
    }
    return true;
}
