/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Every byte of an image is under a checksum, and every block is bound to its place. */
#include <string.h>

#include "halite/base/io.h"
#include "halite/format/record.h"
#include "halite/read/verify.h"
#include "tests/unit/fixture.h"

static struct guest *guest;
static int image;
static off_t image_bytes;

/* Four blocks of one size, one of them traced, in about a kilobyte. */
static int save_small(void)
{
    struct halite_touch touch = { 3, 0 };
    struct halite_pack_options options = {
        .layout = { .memory_block_bytes = 4 * KIB, .locality_block_bytes = 4 * KIB },
    };

    for (uint32_t page = 0; page < 25; page++) {
        memset(halite_ram_address(&guest->ram, page), (int)page + 1, HALITE_PAGE_BYTES);
    }
    return guest_save(guest, &options, &(struct halite_trace){ &touch, 1, 1 }, 0);
}

static void set_up(void)
{
    guest = guest_new(1, (uint32_t[]){ 32, 0 });
    image = save_small();
    image_bytes = lseek(image, 0, SEEK_END);
}

static void tear_down(void)
{
    close(image);
    guest_free(guest);
}

TestSuite(damage, .init = set_up, .fini = tear_down);

static bool verifies(void)
{
    AUTO(halite_reader) *reader = halite_reader_open_file(image, 0, &err);

    return reader && halite_verify(reader, NULL, &err);
}

static void assert_refused(enum halite_code code, off_t where)
{
    cr_assert(!guest_load(guest, image, 0) && err.code == code, "loading, at %ld", (long)where);
    cr_assert(!verifies() && err.code == code, "verifying, at %ld", (long)where);
}

static void flip(off_t offset, unsigned bit)
{
    uint8_t byte;

    cr_assert_eq(pread(image, &byte, 1, offset), 1);
    byte ^= 1U << bit;
    cr_assert_eq(pwrite(image, &byte, 1, offset), 1);
}

Test(damage, a_flipped_bit_is_caught_in_every_byte)
{
    for (off_t offset = 0; offset < image_bytes; offset++) {
        unsigned bit = guest_random(guest, 8);

        flip(offset, bit);
        assert_refused(offset < HALITE_MAGIC_BYTES ? HALITE_FOREIGN : HALITE_CORRUPT, offset);
        flip(offset, bit);
    }
    cr_assert_ok(verifies() && guest_load(guest, image, 0));
}

Test(damage, a_cut_is_caught_at_every_length)
{
    for (off_t length = image_bytes - 1; length > 0; length--) {
        cr_assert_eq(ftruncate(image, length), 0);
        assert_refused(HALITE_CORRUPT, length);
        cr_assert(strstr(err.message, "cut short"), "%s", err.message);
    }
}

Test(damage, bytes_after_the_trailer_are_caught)
{
    cr_assert_eq(ftruncate(image, image_bytes + 1), 0);
    assert_refused(HALITE_CORRUPT, image_bytes);
}

Test(damage, a_block_of_another_image_is_caught_and_named)
{
    AUTO_CLOSE int twin = save_small();
    AUTO(halite_reader) *reader = halite_reader_open_file(twin, 0, &err);
    AUTO_FREE uint8_t *record = halite_reader_read_record(reader, 0, &err);
    struct halite_block_info info = halite_reader_info(reader)->blocks[0];

    cr_assert_eq(pwrite(image, record, info.bytes, (off_t)info.offset), info.bytes);
    assert_refused(HALITE_CORRUPT, 0);
    cr_assert(strstr(err.message, "block 0") && strstr(err.message, "another image"));
}

Test(damage, a_block_out_of_place_is_caught)
{
    AUTO(halite_reader) *reader = halite_reader_open_file(image, 0, &err);
    AUTO_FREE uint8_t *record = halite_reader_read_record(reader, 0, &err);
    const struct halite_block_info *blocks = halite_reader_info(reader)->blocks;

    cr_assert_eq(pwrite(image, record, blocks[0].bytes, (off_t)blocks[1].offset), blocks[0].bytes);
    assert_refused(HALITE_CORRUPT, 0);
    cr_assert(strstr(err.message, "block 1") && strstr(err.message, "out of place"));
}

static void rewrite_preamble(uint32_t version, uint32_t optional_features)
{
    uint8_t raw[HALITE_PREAMBLE_BYTES];
    struct halite_preamble preamble;

    cr_assert_ok(halite_read_at(image, raw, sizeof(raw), 0, &err) &&
                 halite_preamble_decode(raw, sizeof(raw), &preamble, &err));
    preamble.version = version;
    preamble.optional_features = optional_features;
    halite_preamble_encode(&preamble, raw);
    cr_assert_eq(pwrite(image, raw, sizeof(raw), 0), sizeof(raw));
}

Test(damage, a_later_version_asks_for_an_upgrade)
{
    rewrite_preamble(HALITE_FORMAT_VERSION + 1, 0);
    assert_refused(HALITE_UNSUPPORTED, 0);
    cr_assert(strstr(err.message, "upgrade"));
}

Test(damage, an_unknown_optional_feature_is_no_damage)
{
    rewrite_preamble(HALITE_FORMAT_VERSION, 1U << 31);
    cr_assert_ok(verifies() && guest_load(guest, image, 0));
}
