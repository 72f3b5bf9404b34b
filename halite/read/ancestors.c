/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/read/ancestors.h"

#include "halite/base/util.h"

DEFINE_AUTO(halite_holding)

static bool read_preamble(struct halite_source *source, struct halite_preamble *preamble,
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

    return read_preamble(source, &preamble, &ignored) &&
           preamble.required_features == HALITE_FEATURE_ANCESTORS;
}

static bool read_runs(struct halite_source *source, struct halite_holding *holding,
                      struct halite_error *err)
{
    uint8_t header[HALITE_RECORD_HEADER_BYTES];
    struct halite_record record;
    struct halite_decoder payload;

    if (!halite_source_read(source, header, sizeof(header), HALITE_PREAMBLE_BYTES, err) ||
        !halite_record_decode(header, &holding->preamble, HALITE_PREAMBLE_BYTES, &record, err)) {
        return false;
    }
    size_t bytes = sizeof(header) + record.length;

    if (record.offset + bytes > source->bytes) {
        return halite_fail_cut(err);
    }
    AUTO_FREE uint8_t *raw = halite_alloc(bytes, 1, err);

    return raw && halite_source_read(source, raw, bytes, record.offset, err) &&
           halite_record_open(raw, bytes, HALITE_RECORD_KEPT, &holding->preamble, record.offset,
                              &payload, err) &&
           halite_holding_decode(&payload, record.offset + bytes, source->bytes, holding, err);
}

struct halite_holding *halite_holding_read(struct halite_source *source, struct halite_error *err)
{
    AUTO(halite_holding) *holding = halite_alloc(1, sizeof(*holding), err);

    if (!holding || !read_preamble(source, &holding->preamble, err)) {
        return NULL;
    }
    if (holding->preamble.required_features == HALITE_FEATURE_REMNANT) {
        return read_runs(source, holding, err) ? TAKE(holding) : NULL;
    }
    if (!(holding->runs = halite_alloc(1, sizeof(*holding->runs), err))) {
        return NULL;
    }
    holding->runs[0].bytes = source->bytes;
    holding->run_count = !holding->preamble.is_hollow;
    return TAKE(holding);
}

/* By ancestor. The sources are borrowed. */
struct choice {
    struct halite_source *sources[HALITE_MAX_ANCESTORS];
    struct halite_holding *holdings[HALITE_MAX_ANCESTORS];
};

static void choice_clear(struct choice *choice)
{
    for (size_t i = 0; i < HALITE_MAX_ANCESTORS; i++) {
        halite_holding_free(choice->holdings[i]);
    }
}

static bool choose(struct choice *choice, const struct halite_loans *loans,
                   struct halite_source *const *sources, size_t count, struct halite_error *err)
{
    for (size_t i = 0; i < count; i++) {
        AUTO(halite_holding) *holding = halite_holding_read(sources[i], err);

        if (!holding) {
            return halite_fail_prefix(err, "an ancestor");
        }
        for (uint32_t ancestor = 0; holding && ancestor < loans->ancestor_count; ancestor++) {
            if (!choice->holdings[ancestor] && halite_holding_serves(holding, loans, ancestor)) {
                choice->sources[ancestor] = sources[i];
                choice->holdings[ancestor] = TAKE(holding);
            }
        }
    }
    for (uint32_t ancestor = 0; ancestor < loans->ancestor_count; ancestor++) {
        char id[HALITE_ID_TEXT_BYTES];

        if (!choice->holdings[ancestor]) {
            halite_id_format(loans->ancestors[ancestor].bytes, id);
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
    const struct halite_loans *loans = halite_reader_info(reader)->loans;
    struct halite_source *source = halite_reader_source(reader);
    __attribute__((cleanup(choice_clear))) struct choice choice = { 0 };
    struct halite_annex *annex = &source->annex;

    if (!loans->count) {
        return true;
    }
    if (!choose(&choice, loans, sources, count, err) ||
        !(annex->spans = halite_alloc(loans->count, sizeof(*annex->spans), err))) {
        return false;
    }
    for (uint32_t i = 0; i < loans->ancestor_count; i++) {
        annex->ancestors[annex->ancestor_count++] = halite_source_ref(choice.sources[i]);
        source->is_file &= choice.sources[i]->is_file;
    }
    for (uint32_t i = 0; i < loans->count; i++) {
        const struct halite_loan *loan = &loans->items[i];
        struct halite_span span = { source->bytes, loan->record.bytes,
                                    choice.sources[loan->ancestor], 0 };
        struct halite_span *last = i ? &annex->spans[annex->span_count - 1] : NULL;

        halite_holding_find(choice.holdings[loan->ancestor], &loan->record, &span.position);
        if (last && last->source == span.source && last->position + last->bytes == span.position) {
            last->bytes += span.bytes;
        } else {
            annex->spans[annex->span_count++] = span;
        }
        source->bytes += span.bytes;
    }
    return true;
}
