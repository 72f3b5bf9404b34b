/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/convert/stream-cursor.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/stat.h>

#include "halite/base/io.h"
#include "halite/base/util.h"
#include "halite/convert/qemu-stream.h"

bool halite_cursor_init(struct halite_cursor *cursor, int fd, uint64_t position,
                        struct halite_error *err)
{
    struct stat status;

    if (fstat(fd, &status) < 0) {
        return halite_fail_errno(err, errno, "cannot read");
    }
    cursor->fd = fd;
    cursor->position = position;
    cursor->end = MAX((uint64_t)status.st_size, position);
    cursor->buffer_start = cursor->buffer_length = 0;
    return true;
}

static bool has_left(const struct halite_cursor *cursor, uint64_t length, struct halite_error *err)
{
    return length <= cursor->end - cursor->position ||
           halite_fail(
               err, HALITE_CORRUPT,
               "the QEMU stream is cut short; use a complete copy, or save the guest again");
}

const uint8_t *halite_cursor_peek(struct halite_cursor *cursor, size_t length,
                                  struct halite_error *err)
{
    if (!has_left(cursor, length, err)) {
        return NULL;
    }
    if (cursor->position + length > cursor->buffer_start + cursor->buffer_length) {
        size_t wanted = MIN(sizeof(cursor->buffer), cursor->end - cursor->position);

        cursor->buffer_start = cursor->position;
        cursor->buffer_length = 0;
        if (!halite_read_at(cursor->fd, cursor->buffer, wanted, cursor->position, err)) {
            return NULL;
        }
        cursor->buffer_length = wanted;
    }
    return cursor->buffer + (cursor->position - cursor->buffer_start);
}

bool halite_cursor_skip(struct halite_cursor *cursor, uint64_t length, struct halite_error *err)
{
    if (!has_left(cursor, length, err)) {
        return false;
    }
    cursor->position += length;
    return true;
}

bool halite_cursor_number(struct halite_cursor *cursor, size_t length, uint64_t *value,
                          struct halite_error *err)
{
    const uint8_t *bytes = halite_cursor_peek(cursor, length, err);

    if (!bytes) {
        return false;
    }
    *value = load_be(bytes, length);
    cursor->position += length;
    return true;
}

bool halite_cursor_name(struct halite_cursor *cursor, size_t length_bytes,
                        char name[static HALITE_MAX_NAME_BYTES + 1], struct halite_error *err)
{
    const uint8_t *bytes;
    uint64_t length;

    if (!halite_cursor_number(cursor, length_bytes, &length, err)) {
        return false;
    }
    if (!length || length > HALITE_MAX_NAME_BYTES) {
        return halite_cursor_fail(cursor, "a name is empty or too long", err);
    }
    if (!(bytes = halite_cursor_peek(cursor, length, err))) {
        return false;
    }
    if (memchr(bytes, '\0', length)) {
        return halite_cursor_fail(cursor, "a name is not text", err);
    }
    memcpy(name, bytes, length);
    name[length] = '\0';
    cursor->position += length;
    return true;
}

void halite_cursor_error(const struct halite_cursor *cursor, const char *what,
                         struct halite_error *err)
{
    halite_error_set(err, HALITE_CORRUPT, "the QEMU stream is damaged near byte %" PRIu64 ": %s",
                     cursor->position, what);
}
