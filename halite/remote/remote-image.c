/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/remote-image.h"

#include "halite/job/parallel-for.h"
#include "halite/read/ancestors.h"

/* The image is the first of each. */
struct opening {
    const struct halite_part *parts[1 + HALITE_MAX_ANCESTORS];
    struct halite_source *sources[1 + HALITE_MAX_ANCESTORS];
    unsigned count;
};

static void opening_clear(struct opening *o)
{
    for (unsigned i = 0; i < o->count; i++) {
        halite_source_free(o->sources[i]);
    }
}

static bool is_ancestor(const struct halite_part *part)
{
    return part->kind == HALITE_PART_ANCESTOR || part->kind == HALITE_PART_PARTIAL;
}

bool halite_remote_image_has_pieces(const struct halite_manifest *manifest)
{
    FOR_EACH (const struct halite_part, part, manifest->parts) {
        if (halite_part_is_image(part) && !part->pieces.bytes) {
            return false;
        }
    }
    return halite_manifest_find(manifest, HALITE_PART_MEMORY, NULL);
}

static bool load_object(void *opaque, uint64_t index, struct halite_error *err)
{
    return halite_cached_object_load(((struct opening *)opaque)->sources[index], err);
}

/* Reading a byte brings its piece into the cache. The last tasks are for the image's end. */
static bool touch_end(void *opaque, uint64_t index, struct halite_error *err)
{
    const struct opening *o = opaque;
    struct halite_source *source = o->sources[index < o->count ? index : 0];
    uint64_t back = index < o->count ? source->bytes : 1 + (index - o->count) * HALITE_PIECE_BYTES;
    uint8_t byte;

    return !halite_cached_object_is_kept(source) || back > source->bytes ||
           halite_source_read(source, &byte, 1, source->bytes - back, err);
}

struct halite_reader *halite_remote_image_open(struct halite_transfer *transfer,
                                               const struct halite_manifest *manifest,
                                               const struct halite_cache *cache,
                                               void (*files_opened)(void), struct halite_error *err)
{
    __attribute__((cleanup(opening_clear))) struct opening o = {
        { halite_manifest_find(manifest, HALITE_PART_MEMORY, NULL) }, .count = 1
    };
    char id[HALITE_ID_TEXT_BYTES];

    for (guint i = 0; i < manifest->parts->len && o.count < ARRAY_COUNT(o.parts); i++) {
        if (is_ancestor(manifest->parts->pdata[i])) {
            o.parts[o.count++] = manifest->parts->pdata[i];
        }
    }
    for (unsigned i = 0; i < o.count; i++) {
        if (!(o.sources[i] = halite_cached_object_open(transfer, o.parts[i], cache, err))) {
            return NULL;
        }
    }
    if (files_opened) {
        files_opened();
    }
    /* All at once, what the reader would ask for in turn. */
    AUTO(halite_reader) *reader =
        halite_parallel_for(o.count, o.count, load_object, &o, err) &&
                halite_parallel_for(o.count + 2, o.count + 2, touch_end, &o, err)
            ? halite_reader_open(o.sources[0], err)
            : NULL;

    if (!reader) {
        return NULL;
    }
    halite_id_format(halite_reader_info(reader)->id, id);
    if (!g_str_equal(id, o.parts[0]->name) || halite_reader_info(reader)->is_index_only) {
        halite_object_fail_damaged(transfer, &o.parts[0]->object, err);
        return NULL;
    }
    return halite_ancestors_attach(reader, o.sources + 1, o.count - 1, err) ? TAKE(reader) : NULL;
}

bool halite_remote_image_write_index_only(const struct halite_reader *reader, int fd,
                                          struct halite_error *err)
{
    const struct halite_image_info *info = halite_reader_info(reader);
    struct halite_source *source = halite_reader_source(reader);
    uint64_t head_end = info->own_block_count ? info->blocks[0].offset : info->trace_offset;
    off_t base = lseek(fd, 0, SEEK_CUR);
    uint8_t raw[HALITE_PREAMBLE_BYTES];
    struct halite_preamble preamble;

    if (!halite_source_read(source, raw, sizeof(raw), 0, err) ||
        !halite_preamble_decode(raw, sizeof(raw), &preamble, err)) {
        return false;
    }
    preamble.is_index_only = true;
    halite_preamble_encode(&preamble, raw);
    return halite_write_all(fd, raw, sizeof(raw), err) &&
           halite_cached_object_copy(source, sizeof(raw), head_end - sizeof(raw), fd, base, err) &&
           halite_cached_object_copy(source, info->trace_offset,
                                     info->image_bytes - info->trace_offset, fd, base, err);
}

/* Runs are aligned in their object, so that two never share a piece. */
static void add_span(GArray *runs, struct halite_span span)
{
    for (uint64_t at = span.position, end; at < span.position + span.bytes; at = end) {
        struct halite_span *last =
            runs->len ? &g_array_index(runs, struct halite_span, runs->len - 1) : NULL;

        end = MIN((at / HALITE_RUN_BYTES + 1) * HALITE_RUN_BYTES, span.position + span.bytes);
        if (last && last->source == span.source && last->position <= at &&
            last->position / HALITE_RUN_BYTES == at / HALITE_RUN_BYTES) {
            last->bytes = MAX(last->bytes, end - last->position);
        } else {
            struct halite_span run = { 0, end - at, span.source, at };

            g_array_append_val(runs, run);
        }
    }
}

static bool fetch_run(void *opaque, uint64_t index, struct halite_error *err)
{
    const struct halite_span *run = &g_array_index((GArray *)opaque, struct halite_span, index);
    g_autofree uint8_t *bytes = g_malloc(run->bytes);

    return !halite_cached_object_is_kept(run->source) ||
           run->source->read(run->source, bytes, run->bytes, run->position, err) >= 0;
}

bool halite_remote_image_prefetch(const struct halite_reader *reader, bool is_traced,
                                  unsigned width, struct halite_error *err)
{
    const struct halite_image_info *info = halite_reader_info(reader);
    g_autoptr(GArray) runs = g_array_new(false, false, sizeof(struct halite_span));

    for (uint32_t i = 0; i < info->block_count; i++) {
        const struct halite_block_info *block = &info->blocks[i];

        if ((block->origin.kind == HALITE_ORIGIN_ACCESS) == is_traced) {
            add_span(runs, halite_source_locate(halite_reader_source(reader), block->offset,
                                                block->bytes));
        }
    }
    return halite_parallel_for(width, runs->len, fetch_run, runs, err);
}
