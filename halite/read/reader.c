/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/read/reader.h"

#include "halite/base/util.h"
#include "halite/format/metadata.h"

/* On slow storage a request costs more than these bytes, and they are often all that is needed. */
#define FIRST_READ_BYTES (256 * KIB)

/* Part of the image, in memory. */
struct window {
    uint8_t *bytes;
    uint64_t offset;
    size_t length;
};

/* Constant once open. */
struct halite_reader {
    struct halite_source *source;
    struct halite_preamble preamble;
    struct halite_head head;
    struct halite_directory directory;
    struct halite_image_info info;
    struct window tail;
    struct halite_lookup *lookup;
};

static void window_clear(struct window *window)
{
    free(window->bytes);
}

/* Reads a range of the image, taking what it can from a window that begins or ends it. */
static uint8_t *fetch(const struct halite_reader *reader, const struct window *window,
                      uint64_t offset, size_t length, struct halite_error *err)
{
    AUTO_FREE uint8_t *bytes = halite_alloc(length, 1, err);
    uint64_t end = offset + length;
    uint64_t known = MIN(MAX(offset, window->offset), end);
    uint64_t known_end = MAX(MIN(end, window->offset + window->length), known);

    if (!bytes || !halite_source_read(reader->source, bytes, known - offset, offset, err) ||
        !halite_source_read(reader->source, bytes + (known_end - offset), end - known_end,
                            known_end, err)) {
        return NULL;
    }
    if (known < known_end) {
        memcpy(bytes + (known - offset), window->bytes + (known - window->offset),
               known_end - known);
    }
    return TAKE(bytes);
}

static bool window_move(const struct halite_reader *reader, struct window *window, uint64_t offset,
                        size_t length, struct halite_error *err)
{
    uint8_t *bytes = fetch(reader, window, offset, length, err);

    if (!bytes) {
        return false;
    }
    window_clear(window);
    *window = (struct window){ .bytes = bytes, .offset = offset, .length = length };
    return true;
}

/* Returns a checked record, which the caller frees and `payload` borrows. */
static uint8_t *fetch_record(const struct halite_reader *reader, const struct window *window,
                             enum halite_record_type type, uint64_t offset, size_t bytes,
                             struct halite_decoder *payload, struct halite_error *err)
{
    AUTO_FREE uint8_t *raw = fetch(reader, window, offset, bytes, err);

    if (!raw || !halite_record_open(raw, bytes, type, &reader->preamble, offset, payload, err)) {
        return NULL;
    }
    return TAKE(raw);
}

static bool fail_unfinished(struct halite_error *err)
{
    return halite_fail(err, HALITE_CORRUPT,
                       "the image has no valid trailer: it is cut short, its end is damaged, or "
                       "its save never finished; use a complete copy, or save the guest again");
}

static bool read_head(struct halite_reader *reader, uint64_t *head_end, struct halite_error *err)
{
    __attribute__((cleanup(window_clear))) struct window front = { 0 };
    uint64_t image_bytes = reader->info.image_bytes;
    struct halite_record record;
    struct halite_decoder payload;

    if (!window_move(reader, &front, 0, MIN(image_bytes, FIRST_READ_BYTES), err) ||
        !halite_preamble_decode(front.bytes, front.length, &reader->preamble, err) ||
        !halite_preamble_require_image(&reader->preamble, err)) {
        return false;
    }
    if (front.length < HALITE_PREAMBLE_BYTES + HALITE_RECORD_HEADER_BYTES) {
        return fail_unfinished(err);
    }
    if (!halite_record_decode(front.bytes + HALITE_PREAMBLE_BYTES, &reader->preamble,
                              HALITE_PREAMBLE_BYTES, &record, err)) {
        return false;
    }
    size_t bytes = HALITE_RECORD_HEADER_BYTES + (size_t)record.length;

    *head_end = record.offset + bytes;
    if (*head_end + HALITE_TRAILER_BYTES > image_bytes) {
        return fail_unfinished(err);
    }
    AUTO_FREE uint8_t *raw =
        fetch_record(reader, &front, HALITE_RECORD_HEAD, record.offset, bytes, &payload, err);

    return raw && halite_head_decode(&payload, &reader->preamble, &reader->head, err);
}

static bool read_directory(struct halite_reader *reader, uint64_t head_end,
                           struct halite_error *err)
{
    uint64_t end = reader->info.image_bytes, trailer_offset = end - HALITE_TRAILER_BYTES;
    size_t length = MIN(end - head_end, FIRST_READ_BYTES);
    struct halite_decoder payload;

    if (!window_move(reader, &reader->tail, end - length, length, err)) {
        return false;
    }
    if (!halite_record_open(reader->tail.bytes + length - HALITE_TRAILER_BYTES,
                            HALITE_TRAILER_BYTES, HALITE_RECORD_TRAILER, &reader->preamble,
                            trailer_offset, &payload, err)) {
        return fail_unfinished(err);
    }
    uint64_t offset = load_le64(payload.at);

    if (offset < head_end || offset > trailer_offset ||
        trailer_offset - offset > halite_record_max_bytes(HALITE_RECORD_DIRECTORY)) {
        return halite_fail_malformed(err, "trailer");
    }
    AUTO_FREE uint8_t *raw = fetch_record(reader, &reader->tail, HALITE_RECORD_DIRECTORY, offset,
                                          trailer_offset - offset, &payload, err);

    if (!raw || !halite_directory_decode(&payload, &reader->preamble, head_end, offset,
                                         &reader->directory, err)) {
        return false;
    }
    uint32_t count = reader->directory.part_count;

    return !count ||
           reader->directory.parts[count - 1].number * HALITE_MAP_PART_PAGES <
               reader->head.machine->page_count ||
           halite_fail_malformed(err, "page map");
}

struct halite_reader *halite_reader_open(struct halite_source *source, struct halite_error *err)
{
    AUTO(halite_reader) *reader = halite_alloc(1, sizeof(*reader), err);
    uint64_t head_end;

    if (!reader) {
        return NULL;
    }
    struct halite_image_info *info = &reader->info;

    reader->source = halite_source_ref(source);
    info->image_bytes = source->bytes;
    if (!read_head(reader, &head_end, err) || !read_directory(reader, head_end, err)) {
        return NULL;
    }
    info->own_block_count = reader->directory.block_count;
    if (!halite_directory_list_block_refs(&reader->directory, info->image_bytes, err)) {
        return NULL;
    }
    info->refs = &reader->directory.refs;
    info->ancestors = info->refs->ancestors;
    info->ancestor_count = info->refs->ancestor_count;
    for (uint32_t i = 0; i < info->refs->count; i++) {
        info->borrowed_bytes += info->refs->items[i].record.bytes;
    }
    info->is_index_only = reader->preamble.is_index_only;
    info->version = reader->preamble.version;
    memcpy(info->id, reader->preamble.id, sizeof(info->id));
    info->block_bytes = reader->directory.trace_offset - head_end + info->borrowed_bytes;
    info->memory_block_pages = reader->head.memory_block_pages;
    info->locality_block_bytes = reader->head.locality_block_bytes;
    info->trace_count = reader->directory.trace_count;
    info->trace_offset = reader->directory.trace_offset;
    info->trace_bytes = reader->directory.trace_bytes;
    info->blocks = reader->directory.blocks;
    info->block_count = reader->directory.block_count;
    info->parts = reader->directory.parts;
    info->part_count = reader->directory.part_count;

    reader->lookup = halite_lookup_new(&reader->preamble, &reader->directory,
                                       reader->head.machine->page_count, err);
    if (!reader->lookup || !halite_lookup_feed(reader->lookup, reader->tail.offset,
                                               reader->tail.bytes, reader->tail.length, err)) {
        return NULL;
    }
    return TAKE(reader);
}

struct halite_reader *halite_reader_open_file(int fd, uint64_t base, struct halite_error *err)
{
    AUTO(halite_source) *source = halite_source_from_file(fd, base, 0, err);

    return source ? halite_reader_open(source, err) : NULL;
}

void halite_reader_free(struct halite_reader *reader)
{
    if (!reader) {
        return;
    }
    halite_lookup_free(reader->lookup);
    window_clear(&reader->tail);
    halite_directory_clear(&reader->directory);
    halite_machine_free(reader->head.machine);
    halite_source_free(reader->source);
    free(reader);
}

struct halite_source *halite_reader_source(const struct halite_reader *reader)
{
    return reader->source;
}

void halite_reader_close_source(struct halite_reader *reader)
{
    halite_source_free(TAKE(reader->source));
}

const struct halite_machine *halite_reader_machine(const struct halite_reader *reader)
{
    return reader->head.machine;
}

const struct halite_image_info *halite_reader_info(const struct halite_reader *reader)
{
    return &reader->info;
}

struct halite_lookup *halite_reader_lookup(const struct halite_reader *reader)
{
    return reader->lookup;
}

/* Threads may race to read a part; that is rare, and cheaper than a lock held across a read. */
static bool find_place(struct halite_reader *reader, uint32_t page, struct halite_place *place,
                       struct halite_error *err)
{
    while (halite_lookup_find(reader->lookup, page, place, err)) {
        if (place->kind != HALITE_PLACE_UNKNOWN) {
            return true;
        }
        const struct halite_map_part *part = &reader->directory.parts[place->part];
        AUTO_FREE uint8_t *record = fetch(reader, &reader->tail, part->offset, part->bytes, err);

        if (!record ||
            !halite_lookup_feed(reader->lookup, part->offset, record, part->bytes, err)) {
            break;
        }
    }
    return false;
}

bool halite_reader_next_extent(struct halite_reader *reader, uint32_t page,
                               struct halite_extent *extent, struct halite_error *err)
{
    struct halite_place place;

    for (; page < reader->head.machine->page_count;
         page = place.extent.first_page + place.extent.page_count) {
        if (!find_place(reader, page, &place, err)) {
            return false;
        }
        if (place.kind == HALITE_PLACE_BLOCK) {
            *extent = place.extent;
            return true;
        }
    }
    *extent = (struct halite_extent){ .first_page = HALITE_NO_PAGE, .block = HALITE_NO_BLOCK };
    return true;
}

bool halite_reader_find(struct halite_reader *reader, uint32_t page, uint32_t *block,
                        struct halite_error *err)
{
    struct halite_place place;

    if (!find_place(reader, page, &place, err)) {
        return false;
    }
    *block = place.extent.block;
    return true;
}

bool halite_reader_decode_trace(const struct halite_reader *reader, const uint8_t *record,
                                struct halite_trace *trace, struct halite_error *err)
{
    struct halite_decoder payload;

    return halite_record_open(record, reader->info.trace_bytes, HALITE_RECORD_TRACE,
                              &reader->preamble, reader->info.trace_offset, &payload, err) &&
           halite_trace_decode(&payload, reader->head.machine, trace, err);
}

bool halite_reader_trace(struct halite_reader *reader, struct halite_trace *trace,
                         struct halite_error *err)
{
    AUTO_FREE uint8_t *record =
        fetch(reader, &reader->tail, reader->info.trace_offset, reader->info.trace_bytes, err);

    return record && halite_reader_decode_trace(reader, record, trace, err);
}

/* NULL for one of its own blocks. */
static const struct halite_block_ref *block_ref_of(const struct halite_reader *reader,
                                                   uint32_t number)
{
    uint32_t own_count = reader->info.own_block_count;

    return number < own_count ? NULL : &reader->directory.refs.items[number - own_count];
}

static void name_block(const struct halite_reader *reader, uint32_t number,
                       struct halite_error *err)
{
    const struct halite_block_ref *ref = block_ref_of(reader, number);
    char id[HALITE_ID_TEXT_BYTES];

    if (ref) {
        halite_id_format(reader->info.ancestors[ref->ancestor].bytes, id);
        halite_error_prefix(err, "block %u, in the ancestor %s", number, id);
    } else {
        halite_error_prefix(err, "block %u", number);
    }
}

uint8_t *halite_reader_read_record(struct halite_reader *reader, uint32_t number,
                                   struct halite_error *err)
{
    const struct halite_block_info *info = &reader->info.blocks[number];
    uint8_t *record = NULL;

    if (reader->info.is_index_only) {
        (void)halite_fail_index_only(err);
    } else if (info->offset >= reader->source->bytes) {
        halite_error_set(err, HALITE_INVALID, "its file has not been opened");
    } else {
        record = fetch(reader, &(struct window){ 0 }, info->offset, info->bytes, err);
    }
    if (!record) {
        name_block(reader, number, err);
    }
    return record;
}

struct halite_block *halite_reader_decode(const struct halite_reader *reader, uint32_t number,
                                          const uint8_t *record, struct halite_error *err)
{
    const struct halite_block_ref *ref = block_ref_of(reader, number);
    const struct halite_block_info *info = ref ? &ref->record : &reader->info.blocks[number];
    struct halite_preamble owner = reader->preamble;
    struct halite_hidden hidden = { 0 };
    struct halite_block *block = NULL;
    struct halite_decoder payload;

    if (ref) {
        memcpy(owner.id, &reader->info.ancestors[ref->ancestor], sizeof(owner.id));
        hidden = halite_block_ref_hidden(reader->info.refs, ref);
    }
    if (halite_record_open(record, info->bytes, HALITE_RECORD_BLOCK, &owner, info->offset, &payload,
                           err)) {
        block = halite_block_decode(payload, reader->head.machine, info, hidden, err);
    }
    if (!block) {
        name_block(reader, number, err);
    }
    return block;
}

uint64_t halite_image_stored_pages(const struct halite_image_info *info)
{
    uint64_t pages = 0;

    for (uint32_t i = 0; i < info->block_count; i++) {
        pages += halite_block_info_pages(&info->blocks[i]);
    }
    return pages;
}
