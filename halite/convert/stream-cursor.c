/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/convert/stream-cursor.h"

#include <inttypes.h>

#include "halite/base/glib.h"
#include "halite/base/io.h"
#include "halite/convert/qemu-stream.h"

bool halite_cursor_fail(struct halite_cursor *in, enum halite_code code, const char *format, ...)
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

bool halite_cursor_damaged(struct halite_cursor *in, const char *what)
{
    return halite_cursor_fail(in, HALITE_CORRUPT,
                              "the QEMU stream is damaged near byte %" PRIu64 ": %s", in->position,
                              what);
}

static bool has_left(struct halite_cursor *in, uint64_t length)
{
    return (!in->failed && length <= in->end - in->position) ||
           halite_cursor_fail(
               in, HALITE_CORRUPT,
               "the QEMU stream is cut short; use a complete copy, or save the guest again");
}

static const uint8_t *next_bytes(struct halite_cursor *in, size_t length)
{
    if (has_left(in, length) && in->position + length > in->buffer_start + in->buffer_length) {
        in->buffer_start = in->position;
        in->buffer_length = MIN(sizeof(in->buffer), in->end - in->position);
        in->failed = !halite_read_at(in->fd, in->buffer, in->buffer_length, in->position, in->err);
    }
    return in->failed ? NULL : in->buffer + (in->position - in->buffer_start);
}

bool halite_cursor_skip(struct halite_cursor *in, uint64_t length)
{
    if (has_left(in, length)) {
        in->position += length;
    }
    return !in->failed;
}

uint64_t halite_cursor_peek(struct halite_cursor *in, size_t length)
{
    const uint8_t *bytes = next_bytes(in, length);

    return bytes ? load_be(bytes, length) : 0;
}

uint64_t halite_cursor_number(struct halite_cursor *in, size_t length)
{
    uint64_t value = halite_cursor_peek(in, length);

    halite_cursor_skip(in, length);
    return value;
}

const char *halite_cursor_name(struct halite_cursor *in, size_t length_bytes)
{
    uint64_t length = halite_cursor_number(in, length_bytes);
    const uint8_t *bytes = NULL;

    if (!length || length > HALITE_MAX_NAME_BYTES) {
        halite_cursor_damaged(in, "a name is empty or too long");
    } else if ((bytes = next_bytes(in, length)) && memchr(bytes, '\0', length)) {
        halite_cursor_damaged(in, "a name is not text");
    }
    if (!bytes || !halite_cursor_skip(in, length)) {
        return "";
    }
    in->name[length] = '\0';
    return memcpy(in->name, bytes, length);
}
