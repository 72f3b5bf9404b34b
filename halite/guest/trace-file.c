/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A signature line, then a line for each touch: RAM block, offset in it, vCPU.
 * docs/internals/trace-files.md has the whole format. People edit these files, so the reader takes
 * what editors make of them.
 */
#include "halite/guest/trace-file.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "halite/base/util.h"

#define SIGNATURE "halite-trace"
#define VERSION "1"
#define UTF8_BOM "\xef\xbb\xbf"
#define BLANKS " \t"

enum {
    MAX_LINE_BYTES = 4096,
    BUFFER_BYTES = 64 * 1024,
    TOUCH_FIELDS = 3,
};

/* Returns the length written, at most three times that of the name. */
static size_t escape_name(const char *name, char *out)
{
    size_t length = 0;

    for (const uint8_t *at = (const uint8_t *)name; *at; at++) {
        if (*at <= ' ' || *at > '~' || *at == '%' || *at == '#') {
            length += (size_t)snprintf(out + length, 4, "%%%02X", *at);
        } else {
            out[length++] = (char)*at;
        }
    }
    return length;
}

/* `out` has room for MAX_LINE_BYTES. */
static size_t format_touch(struct halite_touch touch, const struct halite_ram_block *block,
                           char *out)
{
    uint64_t offset = (touch.page - block->first_page) * HALITE_PAGE_BYTES;
    size_t length = escape_name(block->name, out);
    char cpu[16] = "-";

    if (touch.cpu != HALITE_UNKNOWN_CPU) {
        snprintf(cpu, sizeof(cpu), "%" PRIu32, touch.cpu);
    }
    return length + (size_t)snprintf(out + length, MAX_LINE_BYTES - length, " 0x%" PRIx64 " %s\n",
                                     offset, cpu);
}

bool halite_trace_file_write(int fd, const struct halite_trace *trace,
                             const struct halite_machine *machine, struct halite_error *err)
{
    static const char head[] = SIGNATURE " " VERSION "\n# RAM block, offset, vCPU\n";
    AUTO_FREE char *buffer = halite_alloc(BUFFER_BYTES, 1, err);
    size_t length = sizeof(head) - 1;

    if (!buffer) {
        return false;
    }
    memcpy(buffer, head, length);
    for (size_t i = 0; i < trace->count; i++) {
        struct halite_touch touch = trace->touches[i];
        const struct halite_ram_block *block = halite_machine_block_of(machine, touch.page);

        if (!block) {
            return halite_fail(err, HALITE_INVALID, "the trace has a page that is not in RAM");
        }
        length += format_touch(touch, block, buffer + length);
        if (length > BUFFER_BYTES - MAX_LINE_BYTES) {
            if (!halite_write_all(fd, buffer, length, err)) {
                return false;
            }
            length = 0;
        }
    }
    return halite_write_all(fd, buffer, length, err);
}

struct parser {
    const struct halite_machine *machine;
    struct halite_trace *trace;
    const struct halite_ram_block *last_block;
    bool has_signature;
    bool after_cr;
    uint64_t line_number;
    size_t line_length;
    char line[MAX_LINE_BYTES + 1];
    char buffer[BUFFER_BYTES];
};

static bool fail_foreign(struct halite_error *err)
{
    return halite_fail(err, HALITE_FOREIGN,
                       "not a trace file, which is ASCII or UTF-8 text that starts with "
                       "'" SIGNATURE " " VERSION "'");
}

static bool unescape_name(char *name)
{
    char *out = name;

    for (const char *at = name; *at; out++) {
        if (*at != '%') {
            *out = *at++;
            continue;
        }
        if (!isxdigit((uint8_t)at[1]) || !isxdigit((uint8_t)at[2])) {
            return false;
        }
        *out = (char)strtoul((char[]){ at[1], at[2], '\0' }, NULL, 16);
        if (!*out) {
            return false;
        }
        at += 3;
    }
    *out = '\0';
    return true;
}

/* Decimal, or hexadecimal after 0x. A leading zero does not mean octal. */
static bool parse_number(const char *text, uint64_t *value)
{
    char *end;

    errno = 0;
    *value = strtoull(text, &end, strncasecmp(text, "0x", 2) == 0 ? 16 : 10);
    return isdigit((uint8_t)*text) && !*end && !errno;
}

static bool parse_signature(struct parser *parser, char **fields, size_t count,
                            struct halite_error *err)
{
    if (count != 2 || strcmp(fields[0], SIGNATURE) != 0) {
        return fail_foreign(err);
    }
    if (strcmp(fields[1], VERSION) != 0) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "this is a trace of version %.20s; reading it takes a newer Halite",
                           fields[1]);
    }
    parser->has_signature = true;
    return true;
}

static bool find_block(struct parser *parser, char *name, struct halite_error *err)
{
    if (!unescape_name(name)) {
        return halite_fail(err, HALITE_CORRUPT, "a %% in a name must start an escape such as %%20");
    }
    if (!parser->last_block || strcmp(parser->last_block->name, name) != 0) {
        parser->last_block = halite_machine_block_named(parser->machine, name);
    }
    return parser->last_block ||
           halite_fail(err, HALITE_INVALID,
                       "the guest has no RAM block '%.255s'; use a trace of this guest", name);
}

static bool parse_touch(struct parser *parser, char **fields, size_t count,
                        struct halite_error *err)
{
    uint64_t offset, cpu = HALITE_UNKNOWN_CPU;

    if (count != TOUCH_FIELDS) {
        return halite_fail(err, HALITE_CORRUPT,
                           "expected a RAM block, an offset and a vCPU, as in 'pc.ram 0x2000 0'");
    }
    if (!find_block(parser, fields[0], err)) {
        return false;
    }
    const struct halite_ram_block *block = parser->last_block;

    if (!parse_number(fields[1], &offset)) {
        return halite_fail(err, HALITE_CORRUPT, "'%.40s' is not an offset such as 0x2000 or 8192",
                           fields[1]);
    }
    if (offset / HALITE_PAGE_BYTES >= block->page_count) {
        return halite_fail(err, HALITE_INVALID,
                           "offset 0x%" PRIx64 " is past the end of RAM block '%s'; "
                           "use a trace of this guest",
                           offset, block->name);
    }
    if (strcmp(fields[2], "-") != 0 && (!parse_number(fields[2], &cpu) || cpu >= HALITE_MAX_CPUS)) {
        return halite_fail(err, HALITE_CORRUPT, "'%.40s' is not a vCPU number below %u, or '-'",
                           fields[2], HALITE_MAX_CPUS);
    }
    struct halite_touch touch = {
        .page = block->first_page + (uint32_t)(offset / HALITE_PAGE_BYTES),
        .cpu = (uint32_t)cpu,
    };

    return halite_trace_add(parser->trace, touch, err);
}

static bool parse_line(struct parser *parser, struct halite_error *err)
{
    char *text = parser->line, *fields[TOUCH_FIELDS + 1], *rest;
    size_t count = 0;

    text[parser->line_length] = '\0';
    parser->line_length = 0;
    if (strncmp(text, UTF8_BOM, strlen(UTF8_BOM)) == 0) {
        text += strlen(UTF8_BOM);
    }
    text[strcspn(text, "#")] = '\0';
    for (char *field = strtok_r(text, BLANKS, &rest); field && count < ARRAY_COUNT(fields);
         field = strtok_r(NULL, BLANKS, &rest)) {
        fields[count++] = field;
    }
    if (!count) {
        return true;
    }
    /* The signature may come again, so that files can be joined with cat. */
    if (!parser->has_signature || (count == 2 && strcmp(fields[0], SIGNATURE) == 0)) {
        return parse_signature(parser, fields, count, err);
    }
    return parse_touch(parser, fields, count, err);
}

static bool parse_byte(struct parser *parser, char byte, struct halite_error *err)
{
    bool ends_crlf = parser->after_cr && byte == '\n';

    parser->after_cr = byte == '\r';
    if (ends_crlf) {
        return true;
    }
    if (byte == '\r' || byte == '\n') {
        if (!parse_line(parser, err)) {
            return false;
        }
        parser->line_number++;
        return true;
    }
    if (!byte || parser->line_length == MAX_LINE_BYTES) {
        return parser->has_signature
                   ? halite_fail(err, HALITE_CORRUPT, "not text, or longer than %d bytes",
                                 MAX_LINE_BYTES)
                   : fail_foreign(err);
    }
    parser->line[parser->line_length++] = byte;
    return true;
}

static bool fail_at_line(const struct parser *parser, struct halite_error *err)
{
    return parser->has_signature && halite_fail_prefix(err, "line %" PRIu64, parser->line_number);
}

bool halite_trace_file_read(const struct halite_input *input, const struct halite_machine *machine,
                            struct halite_trace *trace, struct halite_error *err)
{
    AUTO_FREE struct parser *parser = halite_alloc(1, sizeof(*parser), err);
    ssize_t count;

    if (!parser) {
        return false;
    }
    parser->machine = machine;
    parser->trace = trace;
    parser->line_number = 1;
    while ((count = input->read(input->opaque, parser->buffer, BUFFER_BYTES, err)) > 0) {
        for (ssize_t i = 0; i < count; i++) {
            if (!parse_byte(parser, parser->buffer[i], err)) {
                return fail_at_line(parser, err);
            }
        }
    }
    if (count < 0) {
        return false;
    }
    if (!parse_line(parser, err)) {
        return fail_at_line(parser, err);
    }
    return parser->has_signature || fail_foreign(err);
}
