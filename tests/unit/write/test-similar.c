/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Memory that is equal, or nearly, is paid for once; also in a save that gives pages back. */
#include <stdatomic.h>
#include <string.h>

#include "halite/write/similar.h"
#include "tests/unit/fixture.h"

#define FILE_PAGES 1024u
#define FILE_BYTES (FILE_PAGES * HALITE_PAGE_BYTES)
#define RAM_PAGES (4 * FILE_PAGES)

/* Noise, zeros, more zeros, and the same noise again, `shift` bytes earlier in its pages. */
static struct guest *guest_with_file_twice(size_t shift)
{
    struct guest *guest = guest_new(1, (uint32_t[]){ RAM_PAGES, 0 });

    for (size_t at = 0; at < FILE_BYTES; at++) {
        guest->expected[at] = (uint8_t)guest_random(guest, 256);
    }
    memcpy(guest->expected + 3 * FILE_BYTES - shift, guest->expected, FILE_BYTES);
    memcpy(guest->mappings[0].host, guest->expected, 4 * FILE_BYTES);
    return guest;
}

/* The size of the image, in hundredths of the file's. */
static uint64_t check_image(struct guest *guest, int fd)
{
    uint64_t bytes = (uint64_t)lseek(fd, 0, SEEK_END);

    cr_assert_ok(guest_load(guest, fd, 0));
    guest_assert_right(guest);
    return 100 * bytes / FILE_BYTES;
}

Test(similar, a_shifted_copy_far_away_costs_little)
{
    static const struct {
        size_t shift;
        uint64_t limit;
    } cases[] = { { 8, 125 }, { 128, 125 }, { 2048, 150 }, { 4080, 125 } };

    for (size_t i = 0; i < ARRAY_COUNT(cases); i++) {
        AUTO(guest) *guest = guest_with_file_twice(cases[i].shift);
        struct halite_pack_options options = { 0 };
        AUTO_CLOSE int fd = guest_save(guest, &options, NULL, 0);
        uint64_t size = check_image(guest, fd);

        cr_assert_lt(size, cases[i].limit, "shifted by %zu: %u%%", cases[i].shift, (unsigned)size);
    }
}

Test(similar, physical_order_and_uncompressed_images_are_left_in_order)
{
    static const struct halite_pack_options options[] = {
        { .order = HALITE_ORDER_PHYSICAL },
        { .layout = { .has_codec = true, .codec = HALITE_COMPRESS_NONE } },
    };
    AUTO(guest) *guest = guest_with_file_twice(128);

    for (size_t i = 0; i < ARRAY_COUNT(options); i++) {
        AUTO_CLOSE int fd = guest_save(guest, &options[i], NULL, 0);
        AUTO(halite_reader) *reader = halite_reader_open_file(fd, 0, &err);
        uint32_t last, first;

        cr_assert_ok(halite_reader_find(reader, FILE_PAGES - 1, &last, &err));
        cr_assert_ok(halite_reader_find(reader, 3 * FILE_PAGES, &first, &err));
        cr_assert_geq(first, last);
    }
}

Test(similar, pages_that_share_only_short_stretches_differ_in_signature)
{
    uint64_t rows[2][HALITE_PAGE_BYTES / 8];

    for (uint64_t key = 0; key < 1000; key++) {
        for (uint64_t page = 0; page < 2; page++) {
            for (uint64_t i = 0; i < ARRAY_COUNT(rows[0]); i++) {
                rows[page][i] = i % 16 == 15 ? (2 * key + page) * 32 + i / 16 : key + i % 16;
            }
        }
        cr_assert(halite_page_signature((uint8_t *)rows[0]) !=
                  halite_page_signature((uint8_t *)rows[1]));
    }
}

struct lender {
    struct guest *guest;
    atomic_uint releases[RAM_PAGES];
};

static const uint8_t *lend(void *opaque, uint32_t page, uint8_t *scratch,
                           struct halite_error *error)
{
    struct lender *lender = opaque;

    (void)scratch;
    if (lender->releases[page]) {
        halite_error_set(error, HALITE_IO, "page %u was read after its release", page);
        return NULL;
    }
    return halite_ram_address(&lender->guest->ram, page);
}

static void take_back(void *opaque, const uint32_t *pages, size_t count)
{
    struct lender *lender = opaque;

    for (size_t i = 0; i < count; i++) {
        lender->releases[pages[i]]++;
    }
}

Test(similar, a_lazy_save_stores_copies_once_and_releases_each_page_after_its_last_read)
{
    AUTO(guest) *guest = guest_with_file_twice(0);
    struct lender lender = { .guest = guest };
    struct halite_memory memory = { .page = lend, .release = take_back, .opaque = &lender };
    /* An original, a zero page and a copy; first before the search for copies, then after it. */
    static const struct halite_touch early[] = { { 2, 0 }, { 1100, 0 }, { 3076, 0 } };
    static const struct halite_touch late[] = { { 900, 0 }, { 1200, 0 }, { 4000, 0 } };
    AUTO_CLOSE int fd = new_file();
    AUTO(halite_packer) *packer =
        halite_packer_new(fd, guest->machine, &memory, &(struct halite_pack_options){ 0 }, &err);
    bool done;

    cr_assert_ok(packer && halite_packer_survey(packer, &err) &&
                 halite_packer_touch(packer, early, ARRAY_COUNT(early), &err) &&
                 halite_packer_step(packer, &done, &err) &&
                 halite_packer_touch(packer, late, ARRAY_COUNT(late), &err) &&
                 halite_packer_finish(packer, &err));
    for (uint32_t page = 0; page < RAM_PAGES; page++) {
        cr_assert_eq(lender.releases[page], 1, "page %u", page);
    }
    cr_assert_eq(halite_packer_stats(packer).done_pages, RAM_PAGES);
    cr_assert_lt(check_image(guest, fd), 102);
}
