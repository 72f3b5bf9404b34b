/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/write/packed-memory.h"

#include "halite/base/threads.h"
#include "halite/base/util.h"
#include "halite/format/unpack.h"

DEFINE_AUTO(halite_packed_memory)

struct halite_extent halite_suspended_restore_find(const struct halite_suspended_restore *restore,
                                                   uint32_t page)
{
    struct halite_error ignored; /* The whole map has been checked. */
    struct halite_place place;

    halite_lookup_find(halite_reader_lookup(restore->reader), page, &place, &ignored);
    return place.extent;
}

/* The save goes by the page map, so a block may have no page that the map gives to another. */
struct halite_block *halite_packed_memory_decode(const struct halite_packed_memory *packed,
                                                 uint32_t number, struct halite_error *err)
{
    AUTO(halite_block) *block = halite_reader_decode(packed->restore->reader, number,
                                                     packed->restore->records[number], err);
    struct halite_extent extent = { 0 };

    for (uint32_t i = 0; block && i < block->page_count + block->copy_count; i++) {
        uint32_t page = halite_block_member(block, i);

        if (page - extent.first_page >= extent.page_count) {
            extent = halite_suspended_restore_find(packed->restore, page);
        }
        if (extent.block != number) {
            (void)halite_fail_malformed(err, "page map");
            return NULL;
        }
    }
    return TAKE(block);
}

static bool unpack_locked(struct halite_packed_memory *packed, uint32_t number,
                          struct halite_error *err)
{
    AUTO(halite_block) *block = halite_packed_memory_decode(packed, number, err);

    if (block && !halite_unpacker_expand_into(packed->unpacker, block, packed->buffer, err)) {
        return halite_fail_prefix(err, "block %u", number);
    }
    for (uint32_t i = 0; block && i < block->unit_count; i++) {
        halite_unit_deliver(block, &block->units[i],
                            packed->buffer + block->units[i].first_slot * HALITE_PAGE_BYTES,
                            &packed->installer, err);
        bit_set(packed->restore->unpacked, number);
    }
    return block;
}

static bool is_packed(const struct halite_packed_memory *packed, uint32_t block)
{
    return block != HALITE_NO_BLOCK && packed->restore->records[block];
}

bool halite_packed_memory_unpack(struct halite_packed_memory *packed, uint32_t number,
                                 struct halite_error *err)
{
    if (!is_packed(packed, number)) {
        return true;
    }
    LOCK_GUARD(&packed->lock);
    return bit_test(packed->restore->unpacked, number) || unpack_locked(packed, number, err);
}

struct scan {
    const struct halite_packed_memory *packed;
    const struct halite_installer *installer;
    _Atomic uint64_t next_block; /* Hands out work; publishes nothing. */
};

static bool scan_blocks(void *opaque, const atomic_bool *stop, struct halite_error *err)
{
    struct scan *scan = opaque;
    const struct halite_packed_memory *packed = scan->packed;
    AUTO(halite_unpacker) *unpacker = halite_unpacker_new(err);

    for (uint64_t i; unpacker && !*stop && (i = scan->next_block++) < packed->info->block_count;) {
        if (!packed->restore->records[i]) {
            continue;
        }
        AUTO(halite_block) *block = halite_packed_memory_decode(packed, (uint32_t)i, err);

        if (!block || !halite_unpacker_run(unpacker, block, scan->installer, err)) {
            return false;
        }
    }
    return unpacker;
}

bool halite_packed_memory_scan(const struct halite_packed_memory *packed,
                               const struct halite_installer *installer, struct halite_error *err)
{
    return halite_threads_run("halite-unpack", scan_blocks, &(struct scan){ packed, installer, 0 },
                              err);
}

struct halite_packed_memory *
halite_packed_memory_new(const struct halite_suspended_restore *restore,
                         struct halite_installer installer, struct halite_error *err)
{
    AUTO(halite_packed_memory) *packed = halite_alloc(1, sizeof(*packed), err);

    if (!packed) {
        return NULL;
    }
    pthread_mutex_init(&packed->lock, NULL);
    packed->restore = restore;
    packed->info = halite_reader_info(restore->reader);
    packed->installer = installer;
    if (!(packed->pages =
              halite_bitmap_new(halite_reader_machine(restore->reader)->page_count, err)) ||
        !(packed->unpacker = halite_unpacker_new(err)) ||
        !(packed->buffer = halite_alloc_pages(HALITE_MAX_BLOCK_PAGES, err))) {
        return NULL;
    }
    return TAKE(packed);
}

void halite_packed_memory_free(struct halite_packed_memory *packed)
{
    if (packed) {
        pthread_mutex_destroy(&packed->lock);
        halite_unpacker_free(packed->unpacker);
        halite_free_pages(packed->buffer, HALITE_MAX_BLOCK_PAGES);
        free(packed->pages);
        free(packed);
    }
}

void halite_packed_memory_survey(struct halite_packed_memory *packed)
{
    uint32_t page_count = halite_reader_machine(packed->restore->reader)->page_count;

    for (uint32_t page = 0, end; page < page_count; page = end) {
        struct halite_extent extent = halite_suspended_restore_find(packed->restore, page);

        end = extent.first_page + extent.page_count;
        while (is_packed(packed, extent.block) && page < end) {
            bit_set(packed->pages, page++);
        }
    }
}
