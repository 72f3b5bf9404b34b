/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* libvirt's header. tests/vm/convert/test_convert.py holds it against the real libvirt. */
#include <criterion/criterion.h>

#include "halite/base/bytes.h"
#include "halite/base/util.h"
#include "halite/convert/libvirt-file.h"
#include "tests/memory-file.h"

enum {
    DATA_BYTES = 24,
    FILE_BYTES = HALITE_LIBVIRT_FIXED_BYTES + DATA_BYTES
};

static struct halite_error err;

static void make_file(uint8_t file[static FILE_BYTES])
{
    static const uint8_t start[FILE_BYTES] =
        "LibvirtQemudSave\2\0\0\0\30\0\0\0\1\0\0\0\3\0\0\0\5\0\0\0new";

    memcpy(file, start, FILE_BYTES);
    memcpy(file + HALITE_LIBVIRT_FIXED_BYTES, "<a/>\0<b/>", 10);
}

static struct halite_libvirt_header *decode(const uint8_t *file, size_t length)
{
    AUTO_CLOSE int fd = memory_file(file, length);
    struct halite_input input = halite_input_from_fd(&fd);

    return halite_libvirt_header_read(&input, &err);
}

Test(libvirt_file, writes_back_the_bytes_that_it_read)
{
    uint8_t file[FILE_BYTES], copy[FILE_BYTES + 1];
    AUTO_CLOSE int fd = memory_file(NULL, 0);

    make_file(file);
    AUTO(halite_libvirt_header) *header = decode(file, sizeof(file));

    cr_assert(header && header->was_running && header->format == HALITE_LIBVIRT_XZ);
    cr_assert_str_eq(header->xml, "<a/>");
    cr_assert_str_eq(header->cookie, "<b/>");
    cr_assert(halite_libvirt_header_write(fd, header, &err));
    cr_assert_eq(pread(fd, copy, sizeof(copy), 0), FILE_BYTES);
    cr_assert_arr_eq(copy, file, FILE_BYTES);
}

Test(libvirt_file, leaves_a_new_file_room_for_edits)
{
    struct halite_libvirt_header header = { .xml = "<a/>" };
    AUTO_CLOSE int fd = memory_file(NULL, 0);

    cr_assert(halite_libvirt_header_write(fd, &header, &err));
    cr_assert_eq(lseek(fd, 0, SEEK_CUR), HALITE_LIBVIRT_FIXED_BYTES + 5 + 64 * KIB);
    cr_assert_eq(halite_libvirt_payload_offset(&header), HALITE_LIBVIRT_FIXED_BYTES + 5 + 64 * KIB);
}

Test(libvirt_file, refuses_a_cut_at_any_length)
{
    uint8_t file[FILE_BYTES];

    make_file(file);
    for (size_t length = 0; length < FILE_BYTES; length++) {
        cr_assert_null(decode(file, length));
        cr_assert_eq(err.code, HALITE_CORRUPT);
    }
}

Test(libvirt_file, refuses_bad_fields_by_name)
{
    static const struct {
        size_t at;
        uint32_t value;
        const char *words;
    } cases[] = {
        { 0, 0, "not a libvirt" }, { 12, 0x74726150, "unfinished" }, { 16, 3, "version 3" },
        { 20, 0, "damaged" },      { 20, UINT32_MAX, "limit" },      { 28, 7, "format 7" },
        { 32, 2, "damaged" },      { 32, DATA_BYTES, "damaged" },
    };

    for (size_t i = 0; i < ARRAY_COUNT(cases); i++) {
        uint8_t file[FILE_BYTES];

        make_file(file);
        store_le32(file + cases[i].at, cases[i].value);
        cr_assert_null(decode(file, sizeof(file)), "case %zu", i);
        cr_assert(strstr(err.message, cases[i].words), "case %zu: %s", i, err.message);
    }
}
