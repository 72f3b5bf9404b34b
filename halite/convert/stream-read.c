/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Indexes a QEMU stream in one pass. A page that was sent several times counts as it came last.
 *
 * Streams have no checksums and sections no lengths, so the only defence against misreading is to
 * refuse all that is not understood, and to insist that the parts add up.
 */
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <sys/stat.h>

#include "halite/base/bytes.h"
#include "halite/base/io.h"
#include "halite/convert/device-state.h"
#include "halite/convert/guest.h"
#include "halite/convert/physical-map.h"
#include "halite/convert/qemu-stream.h"
#include "halite/job/progress.h"

enum {
    COMMAND_OPEN_RETURN_PATH = 1,
    COMMAND_PING = 2,
    COMMAND_COLO = 8,
    COMMAND_SWITCHOVER_START = 11, /* The others below this are all for postcopy. */

    MAPPED_RAM_VERSION = 1,
    MAX_SUBSECTIONS = 3,
    UUID_BYTES = 16,
    PAGE_BITS = 12,
    BITMAP_PART_BYTES = 32768,
    RECORDS_PER_REPORT = 4096,
};

/*
 * Buffered reading of big-endian fields. Running out of file is HALITE_CORRUPT. Failure is sticky:
 * the first error stands, and every later result is false, 0 or "".
 */
struct cursor {
    int fd;
    uint64_t position;
    uint64_t end;
    struct halite_error *err;
    bool failed;

    char name[HALITE_MAX_NAME_BYTES + 1];
    uint64_t buffer_start;
    size_t buffer_length;
    uint8_t buffer[256 * KIB];
};

struct parser {
    struct halite_guest *guest;
    bool is_mapped_ram;

    bool has_ram_section;
    uint64_t ram_section_id;
    const struct halite_ram_block *block; /* Of the last page. */
    struct halite_page_set *sent;
    uint32_t sent_count;
    bool has_page_contents;
    uint64_t record_count;

    struct cursor in;
};

HALITE_PRINTF(3)
static bool cursor_fail(struct cursor *in, enum halite_code code, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    g_autofree char *message = g_strdup_vprintf(format, args);
    va_end(args);
    if (!in->failed) {
        halite_error_set(in->err, code, "%s", message);
    }
    in->failed = true;
    return false;
}

static bool cursor_damaged(struct cursor *in, const char *what)
{
    return cursor_fail(in, HALITE_CORRUPT, "the QEMU stream is damaged near byte %" PRIu64 ": %s",
                       in->position, what);
}

static bool has_left(struct cursor *in, uint64_t length)
{
    return (!in->failed && length <= in->end - in->position) ||
           cursor_fail(
               in, HALITE_CORRUPT,
               "the QEMU stream is cut short; use a complete copy, or save the guest again");
}

static const uint8_t *next_bytes(struct cursor *in, size_t length)
{
    if (has_left(in, length) && in->position + length > in->buffer_start + in->buffer_length) {
        in->buffer_start = in->position;
        in->buffer_length = MIN(sizeof(in->buffer), in->end - in->position);
        in->failed = !halite_read_at(in->fd, in->buffer, in->buffer_length, in->position, in->err);
    }
    return in->failed ? NULL : in->buffer + (in->position - in->buffer_start);
}

static bool cursor_skip(struct cursor *in, uint64_t length)
{
    if (has_left(in, length)) {
        in->position += length;
    }
    return !in->failed;
}

/* An integer of 1 to 8 bytes, which is left unread. */
static uint64_t cursor_peek(struct cursor *in, size_t length)
{
    const uint8_t *bytes = next_bytes(in, length);

    return bytes ? load_be(bytes, length) : 0;
}

static uint64_t cursor_number(struct cursor *in, size_t length)
{
    uint64_t value = cursor_peek(in, length);

    cursor_skip(in, length);
    return value;
}

/* A length of `length_bytes` bytes, then text of that length. Valid until the next name is read. */
static const char *cursor_name(struct cursor *in, size_t length_bytes)
{
    uint64_t length = cursor_number(in, length_bytes);
    const uint8_t *bytes = NULL;

    if (!length || length > HALITE_MAX_NAME_BYTES) {
        cursor_damaged(in, "a name is empty or too long");
    } else if ((bytes = next_bytes(in, length)) && memchr(bytes, '\0', length)) {
        cursor_damaged(in, "a name is not text");
    }
    if (!bytes || !cursor_skip(in, length)) {
        return "";
    }
    in->name[length] = '\0';
    return memcpy(in->name, bytes, length);
}

static bool refuse(struct cursor *in, const char *feature)
{
    return cursor_fail(in, HALITE_UNSUPPORTED,
                       "the stream uses %s, which Halite cannot convert; save the guest without it",
                       feature);
}

static bool expect(struct cursor *in, size_t length, uint64_t expected, const char *what)
{
    return cursor_number(in, length) == expected ? !in->failed : cursor_damaged(in, what);
}

static bool read_capabilities(struct parser *parser)
{
    for (uint64_t count = cursor_number(&parser->in, 4); count; count--) {
        const char *name = cursor_name(&parser->in, 1);

        if (strcmp(name, "mapped-ram") != 0) {
            return refuse(&parser->in, name);
        }
        parser->is_mapped_ram = true;
    }
    return !parser->in.failed;
}

/* Appends the stream from `start` up to the cursor. */
static bool keep_since(const struct cursor *in, uint64_t start, struct halite_blob *blob,
                       struct halite_error *err)
{
    size_t length = in->position - start, capacity = blob->length;

    if (length > HALITE_MAX_STATE_BYTES - blob->length) {
        return halite_fail(err, HALITE_UNSUPPORTED, "device state is beyond the limit of %u MiB",
                           HALITE_MAX_STATE_BYTES >> 20);
    }
    if (!halite_grow(&blob->bytes, &capacity, blob->length + length, 1, err) ||
        !halite_read_at(in->fd, blob->bytes + blob->length, length, start, err)) {
        return false;
    }
    blob->length += length;
    return true;
}

static bool read_subsection(struct parser *parser, struct halite_error *err)
{
    struct cursor *in = &parser->in;
    uint64_t start = in->position++;
    const char *name = cursor_name(in, 1);

    expect(in, 4, 1, "unknown version of the configuration");
    /* Capabilities say how RAM is sent, so they do not carry over to another format. */
    if (strcmp(name, "configuration/capabilities") == 0) {
        return read_capabilities(parser);
    }
    if (strcmp(name, "configuration/uuid") == 0) {
        cursor_skip(in, UUID_BYTES);
    } else if (strcmp(name, "configuration/target-page-bits") != 0) {
        return refuse(in, name);
    } else if (cursor_number(in, 4) != PAGE_BITS) {
        return refuse(in, "a page size other than 4 KiB");
    }
    return !in->failed && keep_since(in, start, &parser->guest->machine->state_head, err);
}

/* Other architectures have other page sizes, and the stream does not say so. */
static bool is_x86(const char *type)
{
    return g_str_has_prefix(type, "pc-") || g_str_equal(type, "microvm") ||
           g_str_equal(type, "isapc");
}

static bool read_configuration(struct parser *parser, struct halite_error *err)
{
    struct cursor *in = &parser->in;
    uint64_t start = in->position;

    expect(in, 4, QEMU_MAGIC, "wrong magic number");
    expect(in, 4, QEMU_VERSION, "unknown version");
    if (cursor_number(in, 1) != QEMU_CONFIGURATION) {
        return cursor_fail(in, HALITE_UNSUPPORTED,
                           "the stream does not name its machine type; Halite converts "
                           "those of QEMU 2.4 and later");
    }
    const char *type = cursor_name(in, 4);

    if (!is_x86(type)) {
        return cursor_fail(in, HALITE_UNSUPPORTED,
                           "the machine type is %s; Halite converts only x86 guests", type);
    }
    if (!(parser->guest->machine = halite_machine_new(type, err)) ||
        !keep_since(in, start, &parser->guest->machine->state_head, err)) {
        return false;
    }
    for (int i = 0; i < MAX_SUBSECTIONS && cursor_peek(in, 1) == QEMU_SUBSECTION; i++) {
        if (!read_subsection(parser, err)) {
            return false;
        }
    }
    return !in->failed;
}

/* Where mapped-ram keeps a block: a bitmap of the pages that are there, and room for all. */
struct mapped_block {
    uint64_t bitmap_offset;
    uint64_t pages_offset;
};

static bool skip_mapped_block(struct cursor *in, uint64_t bytes, struct mapped_block *mapped)
{
    uint64_t bitmap_bytes = DIV_UP(bytes / HALITE_PAGE_BYTES, 64) * sizeof(uint64_t);

    expect(in, 4, MAPPED_RAM_VERSION, "unknown version of mapped-ram");
    expect(in, 8, HALITE_PAGE_BYTES, "mapped-ram has the wrong page size");
    mapped->bitmap_offset = cursor_number(in, 8);
    mapped->pages_offset = cursor_number(in, 8);
    if (mapped->bitmap_offset != in->position ||
        mapped->pages_offset < in->position + bitmap_bytes) {
        return cursor_damaged(in, "mapped-ram's offsets are not those of this file");
    }
    return cursor_skip(in, mapped->pages_offset - in->position) && cursor_skip(in, bytes);
}

static bool index_mapped_block(struct parser *parser, const struct halite_ram_block *block,
                               struct mapped_block mapped, struct halite_error *err)
{
    uint8_t bitmap[BITMAP_PART_BYTES];

    for (uint32_t first = 0; first < block->page_count; first += 8 * sizeof(bitmap)) {
        uint32_t count = MIN(block->page_count - first, 8 * sizeof(bitmap));

        if (!halite_read_at(parser->in.fd, bitmap, DIV_UP(count, 64) * sizeof(uint64_t),
                            mapped.bitmap_offset + first / 8, err)) {
            return false;
        }
        for (uint32_t i = 0; i < count; i++) {
            if (!load_le64(bitmap + i / 64 * sizeof(uint64_t))) {
                i |= 63;
            } else if ((bitmap[i / 8] >> (i % 8) & 1) &&
                       !halite_page_store_set(parser->guest->store, block->first_page + first + i,
                                              mapped.pages_offset + (first + i) * HALITE_PAGE_BYTES,
                                              err)) {
                return false;
            }
        }
    }
    return true;
}

static bool create_store(struct parser *parser, struct halite_error *err)
{
    const struct halite_machine *machine = parser->guest->machine;

    /* Even a zero page takes 9 bytes. */
    if (halite_machine_ram_pages(machine) > parser->in.end) {
        return halite_fail(err, HALITE_CORRUPT,
                           "the QEMU stream is far too short for its guest's RAM: it is cut short, "
                           "or multifd sent the pages elsewhere; save the guest again");
    }
    return (parser->sent = halite_page_set_new(machine->page_count, err)) &&
           (parser->guest->store = halite_page_store_new(parser->in.fd, machine->page_count,
                                                         HALITE_PAGES_SCATTERED, err));
}

static bool read_block_table(struct parser *parser, uint64_t total_bytes, struct halite_error *err)
{
    struct halite_machine *machine = parser->guest->machine;
    struct cursor *in = &parser->in;
    g_autofree struct mapped_block *mapped = g_new0(struct mapped_block, HALITE_MAX_RAM_BLOCKS);

    if (parser->guest->store || !total_bytes) {
        return cursor_damaged(in, "the table of RAM blocks is empty or comes twice");
    }
    for (uint64_t bytes; total_bytes; total_bytes -= bytes) {
        const char *name = cursor_name(in, 1);

        bytes = cursor_number(in, 8);
        if (in->failed || !halite_machine_add_block(machine, name, bytes, err)) {
            return false;
        }
        if (bytes > total_bytes) {
            return cursor_damaged(in, "the RAM blocks exceed their total");
        }
        if (parser->is_mapped_ram &&
            !skip_mapped_block(in, bytes, &mapped[machine->block_count - 1])) {
            return false;
        }
    }
    if (!create_store(parser, err)) {
        return false;
    }
    for (size_t i = 0; parser->is_mapped_ram && i < machine->block_count; i++) {
        if (!index_mapped_block(parser, &machine->blocks[i], mapped[i], err)) {
            return false;
        }
    }
    return true;
}

static bool read_page(struct parser *parser, uint64_t offset, unsigned flags,
                      struct halite_error *err)
{
    struct cursor *in = &parser->in;

    if (!parser->guest->store || parser->is_mapped_ram) {
        return cursor_damaged(in, "a page where none can be");
    }
    if (!(flags & QEMU_RAM_SAME_BLOCK)) {
        parser->block = halite_machine_block_named(parser->guest->machine, cursor_name(in, 1));
    }
    if (in->failed || !parser->block || offset / HALITE_PAGE_BYTES >= parser->block->page_count) {
        return cursor_damaged(in, "a page is in no RAM block");
    }
    uint32_t page = parser->block->first_page + (uint32_t)(offset / HALITE_PAGE_BYTES);

    parser->sent_count += !halite_page_set_has(parser->sent, page);
    if (!halite_page_set_add(parser->sent, page, err)) {
        return false;
    }
    if (flags & QEMU_RAM_ZERO) {
        return halite_page_store_set(parser->guest->store, page, HALITE_PAGE_IS_ZERO, err) &&
               expect(in, 1, 0, "a zero page is not zero");
    }
    parser->has_page_contents = true;
    return halite_page_store_set(parser->guest->store, page, in->position, err) &&
           cursor_skip(in, HALITE_PAGE_BYTES);
}

static bool read_ram_record(struct parser *parser, uint64_t word, struct halite_error *err)
{
    unsigned flags = word % HALITE_PAGE_BYTES;

    switch (flags & ~QEMU_RAM_SAME_BLOCK) {
    case QEMU_RAM_ZERO:
    case QEMU_RAM_PAGE:
        return read_page(parser, word - flags, flags, err);
    case QEMU_RAM_BLOCK_TABLE:
        return read_block_table(parser, word - flags, err);
    case QEMU_RAM_XBZRLE:
        return refuse(&parser->in, "XBZRLE");
    case QEMU_RAM_COMPRESSED:
        return refuse(&parser->in, "QEMU's compress capability");
    case QEMU_RAM_MULTIFD:
        return refuse(&parser->in, "multifd");
    case QEMU_RAM_RDMA:
        return refuse(&parser->in, "RDMA");
    default:
        return cursor_damaged(&parser->in, "unknown kind of RAM record");
    }
}

static bool read_ram_section(struct parser *parser, struct halite_error *err)
{
    struct cursor *in = &parser->in;

    for (uint64_t word; (word = cursor_number(in, 8)) != QEMU_RAM_END;) {
        if (!read_ram_record(parser, word, err)) {
            return false;
        }
        if (++parser->record_count % RECORDS_PER_REPORT == 0) {
            progress_report("Indexing", in->position, in->end);
        }
    }
    return expect(in, 1, QEMU_SECTION_FOOTER, "a section has no footer") &&
           expect(in, 4, parser->ram_section_id, "a section has another's footer");
}

/* Something other than RAM that is sent bit by bit, or ahead of RAM. */
static bool refuse_section(const char *name, struct halite_error *err)
{
    if (strstr(name, "vfio")) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "the stream holds VFIO state (%s), which Halite cannot convert; detach "
                           "the device before saving",
                           name);
    }
    return halite_fail(err, HALITE_UNSUPPORTED,
                       "the stream sends the state of '%s' along with RAM, which Halite cannot "
                       "convert; save the guest without it",
                       name);
}

static bool read_first_section(struct parser *parser, uint64_t kind, struct halite_error *err)
{
    struct cursor *in = &parser->in;
    uint64_t id = cursor_number(in, 4);
    const char *name = cursor_name(in, 1);

    if (kind != QEMU_SECTION_START || strcmp(name, "ram") != 0) {
        return !in->failed && refuse_section(name, err);
    }
    if (parser->has_ram_section) {
        return cursor_damaged(in, "RAM starts twice");
    }
    parser->has_ram_section = true;
    parser->ram_section_id = id;
    return expect(in, 4, 0, "unknown instance of RAM") &&
           expect(in, 4, QEMU_RAM_VERSION, "unknown version of RAM") &&
           read_ram_section(parser, err);
}

static bool read_command(struct cursor *in)
{
    uint64_t command = cursor_number(in, 2);
    uint64_t length = cursor_number(in, 2);

    switch (command) {
    case COMMAND_OPEN_RETURN_PATH:
    case COMMAND_PING:
    case COMMAND_SWITCHOVER_START:
        return cursor_skip(in, length);
    case COMMAND_COLO:
        return refuse(in, "COLO");
    default:
        return command && command < COMMAND_SWITCHOVER_START
                   ? refuse(in, "postcopy")
                   : cursor_damaged(in, "unknown command");
    }
}

/* Stops at the first device's section. Background snapshots get there without ending RAM. */
static bool read_sections(struct parser *parser, struct halite_error *err)
{
    struct cursor *in = &parser->in;
    bool is_past_setup = false, ok = true;

    while (ok) {
        uint64_t kind = cursor_number(in, 1);

        if (kind == QEMU_SECTION_FULL && is_past_setup) {
            in->position--;
            return true;
        }
        if (kind == QEMU_SECTION_START || kind == QEMU_SECTION_FULL) {
            ok = read_first_section(parser, kind, err);
        } else if ((kind == QEMU_SECTION_PART || kind == QEMU_SECTION_END) &&
                   parser->guest->store) {
            is_past_setup = true;
            ok = expect(in, 4, parser->ram_section_id, "a section that never started") &&
                 read_ram_section(parser, err);
        } else if (kind == QEMU_COMMAND) {
            ok = read_command(in);
        } else {
            ok = cursor_damaged(in, "unknown kind of section");
        }
    }
    return false;
}

/* Older machine types leave no other sign of multifd in the main channel. */
static bool check_pages_sent(const struct parser *parser, struct halite_error *err)
{
    const struct halite_machine *machine = parser->guest->machine;
    uint32_t missing = halite_machine_ram_pages(machine) - parser->sent_count;

    if (!missing || parser->is_mapped_ram ||
        (parser->has_page_contents && halite_device_state_hints_free_pages(&machine->state_body))) {
        return true;
    }
    return halite_fail(err, HALITE_UNSUPPORTED,
                       "the stream lacks %" PRIu32 " of the guest's pages, as when multifd sends "
                       "them on other channels; save the guest without multifd",
                       missing);
}

static bool read_devices(struct parser *parser, struct halite_error *err)
{
    struct halite_machine *machine = parser->guest->machine;
    uint64_t start = parser->in.position;

    parser->in.position = parser->in.end;
    return keep_since(&parser->in, start, &machine->state_body, err) &&
           halite_device_state_check(&machine->state_body, err) && check_pages_sent(parser, err) &&
           halite_device_state_add_cpus(machine, err) && halite_physical_map_derive(machine, err);
}

struct halite_guest *halite_guest_read_stream(int fd, uint64_t base, struct halite_error *err)
{
    AUTO(halite_guest) *guest = g_new0(struct halite_guest, 1);
    g_autofree struct parser *parser = g_new0(struct parser, 1);
    struct stat status;

    if (fstat(fd, &status) < 0) {
        return halite_fail_errno_null(err, errno, "cannot read");
    }
    parser->guest = guest;
    parser->in.fd = fd;
    parser->in.position = base;
    parser->in.end = MAX((uint64_t)status.st_size, base);
    parser->in.err = err;
    bool ok = read_configuration(parser, err) && read_sections(parser, err) &&
              read_devices(parser, err) && halite_page_store_seal(guest->store, err);

    halite_page_set_free(parser->sent);
    return ok ? TAKE(guest) : NULL;
}
