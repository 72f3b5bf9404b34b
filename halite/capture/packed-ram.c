/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/capture/packed-ram.h"

#include "halite/base/util.h"
#include "halite/format/unpack.h"

struct halite_packed_ram {
    const struct halite_suspended_restore *restore;
    struct halite_installer installer;
    struct halite_packed_memory memory;
    uint64_t *is_packed, *pages; /* Constant once surveyed. */

    pthread_mutex_t lock; /* Guards these and restore->unpacked; held across the installer. */
    struct halite_unpacker *unpacker;
    uint8_t *buffer;
};
DEFINE_AUTO(halite_packed_ram)
DEFINE_AUTO(halite_block)

struct halite_extent halite_packed_ram_find(const struct halite_packed_ram *ram, uint32_t page)
{
    struct halite_error ignored; /* The whole map has been checked. */
    struct halite_place place;

    halite_lookup_find(halite_reader_lookup(ram->restore->reader), page, &place, &ignored);
    return place.extent;
}

static uint32_t block_of(void *opaque, uint32_t page)
{
    return halite_packed_ram_find(opaque, page).block;
}

/* The save goes by the page map, so a block may have no page that the map gives to another. */
static struct halite_block *decode(void *opaque, uint32_t number, struct halite_error *err)
{
    const struct halite_packed_ram *ram = opaque;
    AUTO(halite_block) *block =
        halite_reader_decode(ram->restore->reader, number, ram->restore->records[number], err);
    struct halite_extent extent = { 0 };

    for (uint32_t i = 0; block && i < block->page_count + block->copy_count; i++) {
        uint32_t page = halite_block_member(block, i);

        if (page - extent.first_page >= extent.page_count) {
            extent = halite_packed_ram_find(ram, page);
        }
        if (extent.block != number) {
            (void)halite_fail_malformed(err, "page map");
            return NULL;
        }
    }
    return TAKE(block);
}

static bool unpack_locked(struct halite_packed_ram *ram, uint32_t number, struct halite_error *err)
{
    AUTO(halite_block) *block = decode(ram, number, err);

    for (uint32_t i = 0; block && i < block->unit_count; i++) {
        if (!halite_unpacker_expand_into(
                ram->unpacker, block, &block->units[i],
                ram->buffer + block->units[i].first_slot * HALITE_PAGE_BYTES, err)) {
            return halite_fail_prefix(err, "block %u", number);
        }
    }
    for (uint32_t i = 0; block && i < block->unit_count; i++) {
        halite_unit_deliver(block, &block->units[i],
                            ram->buffer + block->units[i].first_slot * HALITE_PAGE_BYTES,
                            &ram->installer, err);
        bit_set(ram->restore->unpacked, number);
    }
    return block;
}

static bool unpack(void *opaque, uint32_t number, struct halite_error *err)
{
    struct halite_packed_ram *ram = opaque;

    pthread_mutex_lock(&ram->lock);
    bool good = bit_test(ram->restore->unpacked, number) || unpack_locked(ram, number, err);

    pthread_mutex_unlock(&ram->lock);
    return good;
}

static bool is_packed(const struct halite_packed_ram *ram, uint32_t block)
{
    return block != HALITE_NO_BLOCK && ram->restore->records[block];
}

bool halite_packed_ram_unpack(struct halite_packed_ram *ram, uint32_t page,
                              struct halite_error *err)
{
    uint32_t block = block_of(ram, page);

    return !is_packed(ram, block) || unpack(ram, block, err);
}

struct halite_packed_ram *halite_packed_ram_new(const struct halite_suspended_restore *restore,
                                                struct halite_installer installer,
                                                struct halite_error *err)
{
    AUTO(halite_packed_ram) *ram = halite_alloc(1, sizeof(*ram), err);
    const struct halite_image_info *info = halite_reader_info(restore->reader);

    if (!ram) {
        return NULL;
    }
    pthread_mutex_init(&ram->lock, NULL);
    ram->restore = restore;
    ram->installer = installer;
    if (!(ram->is_packed = halite_bitmap_new(info->block_count, err)) ||
        !(ram->pages =
              halite_bitmap_new(halite_reader_machine(restore->reader)->page_count, err)) ||
        !(ram->unpacker = halite_unpacker_new(err)) ||
        !(ram->buffer = halite_alloc_pages(HALITE_MAX_BLOCK_PAGES, err))) {
        return NULL;
    }
    ram->memory = (struct halite_packed_memory){
        .blocks = info->blocks,
        .block_count = info->block_count,
        .is_packed = ram->is_packed,
        .pages = ram->pages,
        .block_of = block_of,
        .decode = decode,
        .unpack = unpack,
        .opaque = ram,
    };
    return TAKE(ram);
}

void halite_packed_ram_free(struct halite_packed_ram *ram)
{
    if (ram) {
        pthread_mutex_destroy(&ram->lock);
        halite_unpacker_free(ram->unpacker);
        halite_free_pages(ram->buffer, HALITE_MAX_BLOCK_PAGES);
        free(ram->is_packed);
        free(ram->pages);
        free(ram);
    }
}

const struct halite_packed_memory *halite_packed_ram_survey(struct halite_packed_ram *ram)
{
    uint32_t page_count = halite_reader_machine(ram->restore->reader)->page_count;

    for (uint32_t page = 0, end; page < page_count; page = end) {
        struct halite_extent extent = halite_packed_ram_find(ram, page);

        end = extent.first_page + extent.page_count;
        if (is_packed(ram, extent.block)) {
            bit_set(ram->is_packed, extent.block);
            while (page < end) {
                bit_set(ram->pages, page++);
            }
        }
    }
    return &ram->memory;
}
