/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/read/verify.h"

#include "halite/base/threads.h"
#include "halite/base/util.h"
#include "halite/format/record.h"
#include "halite/format/unpack.h"
#include "halite/read/ancestors.h"

struct verifier {
    struct halite_reader *reader;
    const struct halite_image_info *info;
    struct halite_verify_observer observer;
    atomic_uint next_block; /* Hands out work; publishes nothing. */

    pthread_mutex_t lock; /* Guards the rest, and calls to the observer. */
    uint64_t *damaged;    /* A bit for each block if only checksums are checked; else NULL. */
    uint64_t done_bytes;
    uint32_t damaged_count;
    uint32_t first_damaged;
    struct halite_error first_damage;
};

/* With the checks on each block, this shows that map and blocks list the same pages. */
static bool check_index(struct halite_reader *reader, struct halite_error *err)
{
    const struct halite_image_info *info = halite_reader_info(reader);
    struct halite_extent extent = { 0 };
    struct halite_trace trace = { 0 };
    uint64_t mapped = 0, stored = halite_image_stored_pages(info);
    bool good = halite_reader_trace(reader, &trace, err) &&
                (trace.count == info->trace_count || halite_fail_malformed(err, "trace"));

    halite_trace_clear(&trace);
    while (good && extent.block != HALITE_NO_BLOCK) {
        good =
            halite_reader_next_extent(reader, extent.first_page + extent.page_count, &extent, err);
        mapped += extent.page_count;
    }
    return good && (mapped == stored || halite_fail_malformed(err, "page map"));
}

static bool check_pages(struct halite_reader *reader, uint32_t number,
                        const struct halite_block *block, struct halite_error *err)
{
    uint32_t count = halite_block_pages(block);
    AUTO_FREE uint32_t *pages = halite_alloc(count, sizeof(*pages), err);

    if (!pages) {
        return false;
    }
    for (uint32_t i = 0; i < count; i++) {
        pages[i] = halite_block_member(block, i);
    }
    qsort(pages, count, sizeof(*pages), halite_page_compare);
    for (uint32_t i = 0; i < count && pages[i] != HALITE_NO_PAGE; i++) {
        uint32_t mapped;

        if (!halite_reader_find(reader, pages[i], &mapped, err)) {
            return false;
        }
        if (mapped != number || (i && pages[i] == pages[i - 1])) {
            return halite_fail_malformed(err, "page map");
        }
    }
    return true;
}

/* Without an unpacker, only as far as its checksum. */
static bool check_block(struct halite_reader *reader, uint32_t number,
                        struct halite_unpacker *unpacker, struct halite_error *err)
{
    AUTO_FREE uint8_t *record = halite_reader_read_record(reader, number, err);
    AUTO(halite_block) *block = record ? halite_reader_decode(reader, number, record, err) : NULL;

    if (!block || !unpacker) {
        return block;
    }
    bool good = check_pages(reader, number, block, err);

    for (uint32_t i = 0; good && i < block->unit_count; i++) {
        good = halite_unpacker_expand(unpacker, block, &block->units[i], err);
    }
    return good || halite_fail_prefix(err, "block %u", number);
}

/* Returns whether to go on. */
static bool report(struct verifier *verifier, uint32_t number, const struct halite_error *damage)
{
    const struct halite_verify_observer *observer = &verifier->observer;

    LOCK_GUARD(&verifier->lock);
    if (damage) {
        if (!verifier->damaged_count++ || number < verifier->first_damaged) {
            verifier->first_damaged = number;
            verifier->first_damage = *damage;
        }
        if (verifier->damaged) {
            bit_set(verifier->damaged, number);
        }
        if (observer->damage) {
            observer->damage(observer->opaque, damage);
        }
    }
    verifier->done_bytes += verifier->info->blocks[number].bytes;
    return !observer->progress ||
           observer->progress(observer->opaque, verifier->done_bytes, verifier->info->block_bytes);
}

static bool check_blocks(void *opaque, const atomic_bool *stop, struct halite_error *err)
{
    struct verifier *verifier = opaque;
    AUTO(halite_unpacker) *unpacker = halite_unpacker_new(err);

    while (unpacker && !*stop) {
        uint32_t number = verifier->next_block++;

        if (number >= verifier->info->block_count) {
            break;
        }
        bool good = check_block(verifier->reader, number, verifier->damaged ? NULL : unpacker, err);

        if (!report(verifier, number, good ? NULL : err)) {
            return halite_fail(err, HALITE_CANCELLED, "cancelled");
        }
    }
    return unpacker;
}

bool halite_verify_blocks(struct halite_reader *reader,
                          const struct halite_verify_observer *observer, uint64_t *damaged,
                          struct halite_error *damage, struct halite_error *err)
{
    struct verifier verifier = {
        .reader = reader,
        .info = halite_reader_info(reader),
        .observer = observer ? *observer : (struct halite_verify_observer){ 0 },
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .damaged = damaged,
    };

    if (!check_index(reader, err) ||
        !halite_threads_run("halite-verify", check_blocks, &verifier, err)) {
        return false;
    }
    *damage = verifier.first_damage;
    if (verifier.damaged_count) {
        halite_error_prefix(damage, "%u of %u blocks cannot be used", verifier.damaged_count,
                            verifier.info->block_count);
    }
    return true;
}

bool halite_verify(struct halite_reader *reader, const struct halite_verify_observer *observer,
                   struct halite_error *err)
{
    struct halite_error damage;

    if (!halite_verify_blocks(reader, observer, NULL, &damage, err)) {
        return false;
    }
    if (damage.code) {
        *err = damage;
    }
    return !damage.code;
}

/* Checks the first record of a run, and takes it off. */
static bool check_record(struct halite_source *source, const struct halite_preamble *preamble,
                         struct halite_stored_range *run, struct halite_error *err)
{
    uint8_t header[HALITE_RECORD_HEADER_BYTES];
    struct halite_record record;

    if (!halite_source_read(source, header, sizeof(header), run->position, err) ||
        !halite_record_decode(header, preamble, run->offset, &record, err)) {
        return false;
    }
    uint64_t bytes = sizeof(header) + record.length;

    if (bytes > run->bytes) {
        return halite_fail_malformed(err, "sequence of records");
    }
    AUTO_FREE uint8_t *payload = halite_alloc(record.length, 1, err);
    uint64_t position = run->position + sizeof(header);

    *run = (struct halite_stored_range){ run->offset + bytes, run->bytes - bytes,
                                         run->position + bytes };
    return payload && halite_source_read(source, payload, record.length, position, err) &&
           halite_record_check(&record, payload, err);
}

bool halite_verify_partial_image(struct halite_source *source, uint32_t *block_count,
                                 struct halite_error *err)
{
    AUTO(halite_extent_map) *extent_map = halite_extent_map_read(source, err);

    for (size_t i = 0; extent_map && i < extent_map->run_count; i++) {
        for (struct halite_stored_range run = extent_map->runs[i]; run.bytes; ++*block_count) {
            if (!check_record(source, &extent_map->preamble, &run, err)) {
                return halite_fail_prefix(err, "block %u", *block_count);
            }
        }
    }
    return extent_map;
}
