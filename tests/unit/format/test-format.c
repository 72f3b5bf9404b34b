/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What is written is what is read, for seeded guests and layouts; and the order is as promised. */
#include <fcntl.h>
#include <string.h>
#include <xxhash.h>

#include "halite/format/metadata.h"
#include "halite/format/unpack.h"
#include "halite/guest/installer.h"
#include "halite/read/verify.h"
#include "tests/unit/fixture.h"

static void unpack_all(struct halite_reader *reader, const struct halite_installer *installer)
{
    AUTO(halite_unpacker) *unpacker = halite_unpacker_new(&err);

    for (uint32_t number = halite_reader_info(reader)->block_count; number--;) {
        AUTO_FREE uint8_t *record = halite_reader_read_record(reader, number, &err);
        AUTO(halite_block) *block = halite_reader_decode(reader, number, record, &err);

        cr_assert_ok(block && halite_unpacker_run(unpacker, block, installer, &err));
    }
}

static void assert_map(const struct guest *guest, struct halite_reader *reader)
{
    for (uint32_t page = 0; page < guest->machine->page_count; page++) {
        bool zero = halite_page_is_zero(guest->expected + page * HALITE_PAGE_BYTES);
        uint32_t block;

        if (!halite_reader_find(reader, page, &block, &err) || (block == HALITE_NO_BLOCK) != zero) {
            cr_assert_fail("page %u is mapped wrongly", page);
        }
    }
}

Test(format, round_trips_any_guest_in_any_layout)
{
    for (unsigned seed = 0; seed < 60; seed++) {
        AUTO(guest) *guest = guest_new(seed, (uint32_t[]){ 1 + seed * 37, 512, 1 + seed % 7, 0 });
        struct halite_pack_options options = {
            .layout = { true, seed % (HALITE_COMPRESS_AUTO + 1), 0,
                        HALITE_PAGE_BYTES << guest_random(guest, 10),
                        HALITE_PAGE_BYTES << guest_random(guest, 11) },
            .order = guest_random(guest, 2) ? HALITE_ORDER_ACCESS : guest_random(guest, 4),
            .keep_duplicates = !guest_random(guest, 4),
        };
        struct halite_installer installer = halite_ram_installer(&guest->ram);
        struct halite_trace trace = { 0 };
        uint64_t base = guest_random(guest, 5000);

        guest_fill(guest);
        for (uint32_t left = guest_random(guest, 400); left; left--) {
            struct halite_touch touch = { guest_random_page(guest), guest_random(guest, 4) - 1 };

            cr_assert_ok(halite_trace_add(&trace, touch, &err));
        }
        AUTO_CLOSE int fd = guest_save(guest, &options, &trace, base);
        AUTO(halite_reader) *reader = halite_reader_open_file(fd, base, &err);

        halite_trace_clear(&trace);
        cr_assert(reader && halite_verify(reader, NULL, &err), "seed %u: %s", seed, err.message);
        cr_assert_arr_eq(halite_reader_machine(reader)->state_body.bytes, "body", 4);
        assert_map(guest, reader);
        guest_empty(guest);
        unpack_all(reader, &installer);
        guest_assert_right(guest);
        cr_assert_ok(guest_load(guest, fd, base));
        guest_assert_right(guest);
    }
}

Test(format, gives_each_vcpu_its_own_blocks_in_touch_order)
{
    AUTO(guest) *guest = guest_new(1, (uint32_t[]){ 4096, 0 });
    struct halite_trace trace = { 0 }, stored = { 0 };
    uint32_t next[2] = { 1998, 3998 };

    memset(guest->mappings[0].host, 7, 4096 * HALITE_PAGE_BYTES);
    for (uint32_t i = 0; i < 1200; i++) {
        cr_assert_ok(halite_trace_add(
            &trace, (struct halite_touch){ next[i % 2] - i / 2 * 2 + 1, i % 2 }, &err));
    }
    AUTO_CLOSE int fd = guest_save(guest, NULL, &trace, 0);
    AUTO(halite_reader) *reader = halite_reader_open_file(fd, 0, &err);
    const struct halite_block_info *info = halite_reader_info(reader)->blocks;

    for (uint32_t number = 0; info[number].origin.kind == HALITE_ORIGIN_ACCESS; number++) {
        AUTO_FREE uint8_t *record = halite_reader_read_record(reader, number, &err);
        AUTO(halite_block) *block = halite_reader_decode(reader, number, record, &err);

        for (uint32_t i = 0; i < block->page_count; i += 2, next[block->origin.id] -= 2) {
            cr_assert_eq(block->pages[i], next[block->origin.id]);
            cr_assert_eq(block->pages[i + 1], block->pages[i] + 1);
        }
    }
    cr_assert(next[0] == 1998 - 1200 && next[1] == 3998 - 1200);
    cr_assert_ok(halite_reader_trace(reader, &stored, &err));
    cr_assert_eq(stored.count, trace.count);
    cr_assert_arr_eq(stored.touches, trace.touches, trace.count * sizeof(*trace.touches));
    halite_trace_clear(&trace);
    halite_trace_clear(&stored);
}

Test(format, keeps_blocks_near_their_size_and_stores_copies_once)
{
    AUTO(guest) *guest = guest_new(2, (uint32_t[]){ 8192, 0 });

    guest_fill(guest);
    AUTO_CLOSE int fd = guest_save(guest, NULL, NULL, 0);
    AUTO(halite_reader) *reader = halite_reader_open_file(fd, 0, &err);
    const struct halite_image_info *info = halite_reader_info(reader);
    uint64_t mean = info->block_bytes / info->block_count, copies = 0;

    for (uint32_t i = 0; i < info->block_count; i++) {
        copies += info->blocks[i].copy_count;
    }
    cr_assert(mean > 48 * KIB && mean < 96 * KIB, "the mean is %llu", (unsigned long long)mean);
    cr_assert_gt(copies, 1000);
}

static const uint8_t *numbered_page(void *opaque, uint32_t page, uint8_t *scratch,
                                    struct halite_error *error)
{
    (void)opaque;
    (void)error;
    memset(scratch, 1, HALITE_PAGE_BYTES);
    store_le32(scratch, page);
    return scratch;
}

Test(format, has_a_small_index_for_a_sparse_guest_of_64_gib)
{
    struct halite_machine *machine = halite_machine_new("large", &err);
    AUTO_CLOSE int fd = new_file();
    uint32_t block;

    cr_assert_ok(halite_machine_add_block(machine, "ram", 64 * GIB, &err));
    AUTO_FREE uint64_t *populated = halite_bitmap_new(machine->page_count, &err);
    struct halite_memory memory = { .page = numbered_page, .populated = populated };

    for (uint32_t page = HALITE_MAP_PART_PAGES - 1; page < machine->page_count; page += 1 << 20) {
        bit_set(populated, page);
        bit_set(populated, page + 1);
    }
    struct halite_packer *packer =
        halite_packer_new(fd, machine, &memory, &(struct halite_pack_options){ 0 }, &err);

    cr_assert_ok(halite_packer_survey(packer, &err) && halite_packer_finish(packer, &err));
    halite_packer_free(packer);
    halite_machine_free(machine);

    AUTO(halite_reader) *reader = halite_reader_open_file(fd, 0, &err);

    cr_assert_ok(reader && halite_verify(reader, NULL, &err));
    cr_assert_lt(halite_reader_info(reader)->image_bytes, 4 * KIB);
    cr_assert(halite_reader_find(reader, HALITE_MAP_PART_PAGES, &block, &err) && block == 0);
    cr_assert(halite_reader_find(reader, 1 << 20, &block, &err) && block == HALITE_NO_BLOCK);
}

Test(format, refuses_a_layout_out_of_range)
{
    const struct halite_layout bad[] = {
        { .memory_block_bytes = 12 * KIB },       { .memory_block_bytes = 4 * MIB },
        { .locality_block_bytes = KIB },          { .locality_block_bytes = 8 * MIB },
        { true, HALITE_COMPRESS_ZLIB, 10, 0, 0 },
    };

    for (size_t i = 0; i < ARRAY_COUNT(bad); i++) {
        struct halite_layout layout = bad[i];

        cr_assert(!halite_layout_settle(&layout, &err) && err.code == HALITE_INVALID);
    }
}

/* Adds up a hash of each page, so that the order of delivery does not matter. */
static bool hash_pages(void *opaque, uint32_t first_page, uint32_t count, const uint8_t *bytes,
                       struct halite_error *error)
{
    (void)error;
    for (uint32_t i = 0; i < count; i++) {
        *(uint64_t *)opaque +=
            XXH3_64bits_withSeed(bytes + i * HALITE_PAGE_BYTES, HALITE_PAGE_BYTES, first_page + i);
    }
    return true;
}

/* These files are never remade. tests/vm/format/test_golden.py restores them, and knows their
 * contents. */
Test(format, reads_the_golden_images_of_version_1)
{
    const struct {
        const char *path;
        enum halite_codec codec;
        uint64_t hash;
    } images[] = {
        { GOLDEN_DIR "/v1-lz4.halite", HALITE_COMPRESS_LZ4, 0xf9fc86892d01dceb },
        { GOLDEN_DIR "/v1-zlib.halite", HALITE_COMPRESS_ZLIB, 0xb5167721daaa7517 },
        { GOLDEN_DIR "/v1-zstd.halite", HALITE_COMPRESS_ZSTD, 0xef1967e921a2336 },
    };

    for (size_t i = 0; i < ARRAY_COUNT(images); i++) {
        AUTO_CLOSE int fd = open(images[i].path, O_RDONLY | O_CLOEXEC);
        AUTO(halite_reader) *reader = halite_reader_open_file(fd, 0, &err);
        uint64_t hash = 0;

        cr_assert_ok(reader && halite_verify(reader, NULL, &err));
        cr_assert_str_eq(halite_reader_machine(reader)->type, "pc-i440fx-10.0");
        cr_assert_eq(halite_reader_info(reader)->version, 1);
        cr_assert_eq(halite_reader_info(reader)->blocks[0].origin.kind, HALITE_ORIGIN_ACCESS);
        cr_assert_eq(halite_reader_info(reader)->blocks[0].codec, images[i].codec);
        unpack_all(reader, &(struct halite_installer){ hash_pages, &hash });
        cr_assert_eq(hash, images[i].hash, "%s: 0x%llx", images[i].path, (unsigned long long)hash);
    }
}
