/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/convert/libvirt-file.h"

#include <inttypes.h>

#include "halite/base/bytes.h"
#include "halite/base/glib.h"

#define MAGIC_FINISHED "LibvirtQemudSave"
#define MAGIC_UNFINISHED "LibvirtQemudPart"

enum {
    VERSION = 2,
    SPARE_BYTES = 64 * 1024,
};

const char *halite_libvirt_format_name(enum halite_libvirt_format format)
{
    static const char *const names[] = { "raw", "gzip", "bzip2", "xz", "lzop", "zstd", "sparse" };

    return names[format];
}

static bool starts_with(const uint8_t *bytes, const char *magic)
{
    return memcmp(bytes, magic, HALITE_LIBVIRT_MAGIC_BYTES) == 0;
}

bool halite_libvirt_has_magic(const uint8_t *bytes, size_t length)
{
    return length >= HALITE_LIBVIRT_MAGIC_BYTES &&
           (starts_with(bytes, MAGIC_FINISHED) || starts_with(bytes, MAGIC_UNFINISHED));
}

static bool check_data_bytes(uint64_t bytes, struct halite_error *err)
{
    return bytes <= HALITE_LIBVIRT_MAX_DATA_BYTES ||
           halite_fail(err, HALITE_UNSUPPORTED,
                       "libvirt's XML takes %" PRIu64 " bytes, beyond the limit of %u MiB", bytes,
                       HALITE_LIBVIRT_MAX_DATA_BYTES >> 20);
}

static bool decode_fixed(const uint8_t raw[static HALITE_LIBVIRT_FIXED_BYTES],
                         struct halite_libvirt_header *header, bool must_be_finished,
                         struct halite_error *err)
{
    uint32_t version = load_le32(raw + HALITE_LIBVIRT_AT_VERSION),
             format = load_le32(raw + HALITE_LIBVIRT_AT_FORMAT);

    if (must_be_finished && starts_with(raw, MAGIC_UNFINISHED)) {
        return halite_fail(err, HALITE_CORRUPT,
                           "this libvirt save file is unfinished: the save failed or is still "
                           "going on; wait for it, or save the guest again");
    }
    if (!halite_libvirt_has_magic(raw, HALITE_LIBVIRT_FIXED_BYTES)) {
        return halite_fail(err, HALITE_FOREIGN, "not a libvirt save file");
    }
    if (version != VERSION) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "this libvirt save file has version %" PRIu32 "; Halite knows only %d",
                           version, VERSION);
    }
    if (format > HALITE_LIBVIRT_SPARSE) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "this libvirt save file has the unknown format %" PRIu32
                           "; save it again with save_image_format = \"raw\"",
                           format);
    }
    header->format = format;
    header->was_running = load_le32(raw + HALITE_LIBVIRT_AT_WAS_RUNNING);
    header->data_bytes = load_le32(raw + HALITE_LIBVIRT_AT_DATA_BYTES);
    memcpy(header->reserved, raw + HALITE_LIBVIRT_AT_RESERVED, sizeof(header->reserved));
    return check_data_bytes(header->data_bytes, err);
}

/* The string that starts at `start` and must end before `end`. */
static char *copy_string(const char *data, size_t start, size_t end, struct halite_error *err)
{
    if (start >= end || !memchr(data + start, '\0', end - start)) {
        return halite_fail_null(err, HALITE_CORRUPT, "the XML in libvirt's header is damaged");
    }
    return g_strdup(data + start);
}

static struct halite_libvirt_header *read_header(const struct halite_input *input,
                                                 bool must_be_finished, struct halite_error *err)
{
    AUTO(halite_libvirt_header) *header = g_new0(struct halite_libvirt_header, 1);
    uint8_t raw[HALITE_LIBVIRT_FIXED_BYTES];

    if (!halite_input_read(input, raw, sizeof(raw), err) ||
        !decode_fixed(raw, header, must_be_finished, err)) {
        return NULL;
    }
    size_t end = header->data_bytes,
           cookie_offset = load_le32(raw + HALITE_LIBVIRT_AT_COOKIE_OFFSET);
    AUTO_FREE char *data = halite_alloc(end, 1, err);

    if (!data || !halite_input_read(input, data, end, err) ||
        (cookie_offset && !(header->cookie = copy_string(data, cookie_offset, end, err))) ||
        !(header->xml = copy_string(data, 0, cookie_offset ? cookie_offset : end, err))) {
        return NULL;
    }
    return TAKE(header);
}

struct halite_libvirt_header *halite_libvirt_header_read(const struct halite_input *input,
                                                         struct halite_error *err)
{
    return read_header(input, true, err);
}

struct halite_libvirt_header *halite_libvirt_header_read_any(const struct halite_input *input,
                                                             struct halite_error *err)
{
    return read_header(input, false, err);
}

void halite_libvirt_header_free(struct halite_libvirt_header *header)
{
    if (header) {
        free(header->xml);
        free(header->cookie);
        free(header);
    }
}

static uint64_t data_bytes_of(const struct halite_libvirt_header *header)
{
    uint64_t used = strlen(header->xml) + 1 + (header->cookie ? strlen(header->cookie) + 1 : 0);

    return used <= header->data_bytes ? header->data_bytes : used + SPARE_BYTES;
}

uint64_t halite_libvirt_payload_offset(const struct halite_libvirt_header *header)
{
    return HALITE_LIBVIRT_FIXED_BYTES + data_bytes_of(header);
}

bool halite_libvirt_header_write(int fd, const struct halite_libvirt_header *header,
                                 struct halite_error *err)
{
    static const uint8_t magic[HALITE_LIBVIRT_MAGIC_BYTES] = MAGIC_FINISHED;
    uint64_t data_bytes = data_bytes_of(header);
    size_t xml_bytes = strlen(header->xml) + 1;

    if (!check_data_bytes(data_bytes, err)) {
        return false;
    }
    g_autofree uint8_t *raw = g_malloc0(HALITE_LIBVIRT_FIXED_BYTES + data_bytes);

    memcpy(raw, magic, sizeof(magic));
    store_le32(raw + HALITE_LIBVIRT_AT_VERSION, VERSION);
    store_le32(raw + HALITE_LIBVIRT_AT_DATA_BYTES, (uint32_t)data_bytes);
    store_le32(raw + HALITE_LIBVIRT_AT_WAS_RUNNING, header->was_running);
    store_le32(raw + HALITE_LIBVIRT_AT_FORMAT, header->format);
    memcpy(raw + HALITE_LIBVIRT_AT_RESERVED, header->reserved, sizeof(header->reserved));
    memcpy(raw + HALITE_LIBVIRT_FIXED_BYTES, header->xml, xml_bytes);
    if (header->cookie) {
        store_le32(raw + HALITE_LIBVIRT_AT_COOKIE_OFFSET, (uint32_t)xml_bytes);
        memcpy(raw + HALITE_LIBVIRT_FIXED_BYTES + xml_bytes, header->cookie,
               strlen(header->cookie) + 1);
    }
    return halite_write_all(fd, raw, HALITE_LIBVIRT_FIXED_BYTES + data_bytes, err);
}
