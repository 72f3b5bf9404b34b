/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The threads take turns at the source: one reads a block's record under the lock, then checks and
 * unpacks it while the next one reads.
 */
#include "halite/read/load.h"

#include "halite/base/threads.h"
#include "halite/base/util.h"
#include "halite/format/metadata.h"
#include "halite/format/unpack.h"
#include "halite/read/ancestors.h"

/* The kernel's own read-ahead is too small for a disk that counts requests. */
#define READAHEAD_STEP MIB
#define READAHEAD_BYTES (8 * MIB)

struct record_buffer {
    struct halite_record record;
    uint8_t *payload;
    size_t capacity;
};

struct halite_loader {
    /* Constant while the threads run. */
    struct halite_source *source;
    struct halite_reader *reader; /* Or else the next two. */
    struct halite_preamble preamble;
    struct halite_head head;
    const struct halite_installer *installer;
    const uint64_t *wanted; /* NULL for all blocks. */

    /* Guards the source, and is held while reading it. */
    pthread_mutex_t lock;
    struct halite_record next; /* Its header has been read, and its payload has not. */
    uint64_t bytes;            /* Read so far. */
    uint64_t expected;         /* How far the source has been told to read ahead. */
    bool broken;

    atomic_uint next_listed; /* Hands out work; publishes nothing. */

    /* Statistics; they publish nothing. */
    _Atomic uint64_t block_bytes, block_count, page_count;
};

static void record_buffer_clear(struct record_buffer *buffer)
{
    free(buffer->payload);
}
#define AUTO_RECORD_BUFFER __attribute__((cleanup(record_buffer_clear))) struct record_buffer

static void read_ahead(struct halite_loader *loader, uint64_t offset)
{
    for (; loader->expected < offset + READAHEAD_BYTES; loader->expected += READAHEAD_STEP) {
        halite_source_expect(loader->source, loader->expected, READAHEAD_STEP);
    }
}

static bool read_next(struct halite_loader *loader, void *buffer, size_t length,
                      struct halite_error *err)
{
    uint64_t offset = loader->bytes;

    read_ahead(loader, offset);
    loader->bytes += length;
    return halite_source_read(loader->source, buffer, length, offset, err);
}

static bool read_header(struct halite_loader *loader, struct halite_error *err)
{
    uint8_t header[HALITE_RECORD_HEADER_BYTES];
    uint64_t offset = loader->bytes;

    return read_next(loader, header, sizeof(header), err) &&
           halite_record_decode(header, &loader->preamble, offset, &loader->next, err);
}

/* Takes the next record, unchecked, and reads the header of the one after. */
static bool read_record(struct halite_loader *loader, enum halite_record_type type,
                        struct record_buffer *buffer, struct halite_error *err)
{
    if (loader->next.type != type) {
        return halite_fail_malformed(err, "sequence of records");
    }
    buffer->record = loader->next;
    /* The buffer grows as bytes arrive, so a false length costs nothing. */
    for (size_t done = 0, step; done < buffer->record.length; done += step) {
        step = MIN(buffer->record.length - done, MIB);
        if (!halite_grow(&buffer->payload, &buffer->capacity, done + step, 1, err) ||
            !read_next(loader, buffer->payload + done, step, err)) {
            return false;
        }
    }
    return type == HALITE_RECORD_TRAILER || read_header(loader, err);
}

static bool read_checked(struct halite_loader *loader, enum halite_record_type type,
                         struct record_buffer *buffer, struct halite_decoder *payload,
                         struct halite_error *err)
{
    if (!read_record(loader, type, buffer, err)) {
        return false;
    }
    *payload = (struct halite_decoder){ .at = buffer->payload, .left = buffer->record.length };
    return halite_record_check(&buffer->record, buffer->payload, err);
}

static bool read_preamble(struct halite_loader *loader, struct halite_error *err)
{
    loader->bytes = HALITE_PREAMBLE_BYTES;
    return halite_source_read_preamble(loader->source, &loader->preamble, err) &&
           halite_preamble_require_image(&loader->preamble, err) &&
           (!loader->preamble.is_index_only || halite_fail_index_only(err)) &&
           (!loader->preamble.required_features ||
            halite_fail(err, HALITE_UNSUPPORTED,
                        "an incremental image cannot come through a pipe; give the file itself, "
                        "or flatten it with 'halite convert'"));
}

static struct halite_loader *loader_new(struct halite_source *source, struct halite_error *err)
{
    struct halite_loader *loader = halite_alloc(1, sizeof(*loader), err);

    if (loader) {
        loader->source = halite_source_ref(source);
        pthread_mutex_init(&loader->lock, NULL);
    }
    return loader;
}

struct halite_loader *halite_loader_from_reader(struct halite_reader *reader,
                                                struct halite_error *err)
{
    struct halite_loader *loader = loader_new(halite_reader_source(reader), err);

    if (loader) {
        loader->reader = reader;
    }
    return loader;
}

struct halite_loader *halite_loader_open(struct halite_source *source, struct halite_error *err)
{
    AUTO(halite_loader) *loader = loader_new(source, err);
    AUTO_RECORD_BUFFER buffer = { 0 };
    struct halite_decoder payload;

    if (!loader || !read_preamble(loader, err) || !read_header(loader, err) ||
        !read_checked(loader, HALITE_RECORD_HEAD, &buffer, &payload, err) ||
        !halite_head_decode(&payload, &loader->preamble, &loader->head, err)) {
        return NULL;
    }
    return TAKE(loader);
}

void halite_loader_free(struct halite_loader *loader)
{
    if (loader) {
        pthread_mutex_destroy(&loader->lock);
        halite_machine_free(loader->head.machine);
        halite_source_free(loader->source);
        free(loader);
    }
}

const struct halite_machine *halite_loader_machine(const struct halite_loader *loader)
{
    return loader->reader ? halite_reader_machine(loader->reader) : loader->head.machine;
}

static bool unpack(struct halite_loader *loader, const struct record_buffer *buffer,
                   struct halite_unpacker *unpacker, struct halite_error *err)
{
    if (!halite_record_check(&buffer->record, buffer->payload, err)) {
        return false;
    }
    struct halite_decoder payload = { .at = buffer->payload, .left = buffer->record.length };
    AUTO(halite_block) *block =
        halite_block_decode(payload, loader->head.machine, NULL, (struct halite_hidden){ 0 }, err);

    if (!block || !halite_unpacker_run(unpacker, block, loader->installer, err)) {
        return false;
    }
    loader->block_bytes += HALITE_RECORD_HEADER_BYTES + buffer->record.length;
    loader->page_count += halite_block_pages(block);
    return true;
}

static bool load_blocks(void *opaque, const atomic_bool *stop, struct halite_error *err)
{
    struct halite_loader *loader = opaque;
    AUTO(halite_unpacker) *unpacker = halite_unpacker_new(err);
    AUTO_RECORD_BUFFER buffer = { 0 };

    while (unpacker && !*stop) {
        pthread_mutex_lock(&loader->lock);
        if (loader->broken || loader->next.type != HALITE_RECORD_BLOCK) {
            pthread_mutex_unlock(&loader->lock);
            break;
        }
        unsigned long long number = loader->block_count++;
        bool good = read_record(loader, HALITE_RECORD_BLOCK, &buffer, err);

        loader->broken = !good;
        pthread_mutex_unlock(&loader->lock);
        if (!good) {
            return false;
        }
        if (!unpack(loader, &buffer, unpacker, err)) {
            return halite_fail_prefix(err, "block %llu", number);
        }
    }
    return unpacker;
}

static bool load_listed_block(struct halite_loader *loader, uint32_t number,
                              struct halite_unpacker *unpacker, struct halite_error *err)
{
    const struct halite_block_info *info = &halite_reader_info(loader->reader)->blocks[number];

    pthread_mutex_lock(&loader->lock);
    loader->expected = MAX(loader->expected, info->offset);
    read_ahead(loader, info->offset);
    pthread_mutex_unlock(&loader->lock);

    AUTO_FREE uint8_t *record = halite_reader_read_record(loader->reader, number, err);
    AUTO(halite_block) *block =
        record ? halite_reader_decode(loader->reader, number, record, err) : NULL;

    if (!block) {
        return false;
    }
    if (!halite_unpacker_run(unpacker, block, loader->installer, err)) {
        return halite_fail_prefix(err, "block %u", number);
    }
    loader->block_count++;
    loader->block_bytes += info->bytes;
    loader->page_count += halite_block_info_pages(info);
    return true;
}

static bool load_listed_blocks(void *opaque, const atomic_bool *stop, struct halite_error *err)
{
    struct halite_loader *loader = opaque;
    uint32_t count = halite_reader_info(loader->reader)->block_count;
    AUTO(halite_unpacker) *unpacker = halite_unpacker_new(err);

    for (uint32_t number; unpacker && !*stop && (number = loader->next_listed++) < count;) {
        if ((!loader->wanted || bit_test(loader->wanted, number)) &&
            !load_listed_block(loader, number, unpacker, err)) {
            return false;
        }
    }
    return unpacker;
}

/* The index is of no use front to back, but it is checked: its trailer commits the image. */
static bool read_index(struct halite_loader *loader, struct halite_trace *trace,
                       struct halite_error *err)
{
    AUTO_RECORD_BUFFER buffer = { 0 };
    struct halite_decoder payload;
    bool good = read_checked(loader, HALITE_RECORD_TRACE, &buffer, &payload, err) &&
                halite_trace_decode(&payload, loader->head.machine, trace, err);

    while (good && loader->next.type == HALITE_RECORD_MAP) {
        good = read_checked(loader, HALITE_RECORD_MAP, &buffer, &payload, err);
    }
    return good && read_checked(loader, HALITE_RECORD_DIRECTORY, &buffer, &payload, err) &&
           read_checked(loader, HALITE_RECORD_TRAILER, &buffer, &payload, err);
}

bool halite_loader_run(struct halite_loader *loader, const struct halite_installer *installer,
                       struct halite_trace *trace, struct halite_error *err)
{
    uint8_t extra;
    size_t count;

    loader->installer = installer;
    if (loader->reader) {
        return halite_threads_run("halite-load", load_listed_blocks, loader, err) &&
               halite_reader_trace(loader->reader, trace, err);
    }
    if (!halite_threads_run("halite-load", load_blocks, loader, err) ||
        !read_index(loader, trace, err) ||
        !halite_source_read_up_to(loader->source, &extra, 1, loader->bytes, &count, err)) {
        return false;
    }
    return !count || halite_fail(err, HALITE_CORRUPT,
                                 "something follows the image's trailer; " HALITE_DAMAGE_REMEDY);
}

bool halite_loader_run_some(struct halite_loader *loader, const uint64_t *wanted,
                            const struct halite_installer *installer, struct halite_trace *trace,
                            struct halite_error *err)
{
    loader->wanted = wanted;
    return halite_loader_run(loader, installer, trace, err);
}

struct halite_load_stats halite_loader_stats(struct halite_loader *loader)
{
    return (struct halite_load_stats){
        .block_bytes = loader->block_bytes,
        .block_count = loader->block_count,
        .page_count = loader->page_count,
    };
}
