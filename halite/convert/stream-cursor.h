/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Buffered reading of big-endian fields from a file. Running out of file is HALITE_CORRUPT. */
#ifndef HALITE_STREAM_CURSOR_H
#define HALITE_STREAM_CURSOR_H

#include "halite/guest/machine.h"

#define HALITE_CURSOR_BUFFER_BYTES ((size_t)256 * 1024)

struct halite_cursor {
    int fd;
    uint64_t position;
    uint64_t end;

    uint64_t buffer_start;
    size_t buffer_length;
    uint8_t buffer[HALITE_CURSOR_BUFFER_BYTES];
};

/* The cursor runs from `position` to the end of the file. */
bool halite_cursor_init(struct halite_cursor *cursor, int fd, uint64_t position,
                        struct halite_error *err);

/* The next bytes, no more than the buffer holds. They are valid until the next call. */
const uint8_t *halite_cursor_peek(struct halite_cursor *cursor, size_t length,
                                  struct halite_error *err);
bool halite_cursor_skip(struct halite_cursor *cursor, uint64_t length, struct halite_error *err);

/* An integer of 1 to 8 bytes. */
bool halite_cursor_number(struct halite_cursor *cursor, size_t length, uint64_t *value,
                          struct halite_error *err);

/* A length of `length_bytes` bytes, then text of that length. */
bool halite_cursor_name(struct halite_cursor *cursor, size_t length_bytes,
                        char name[static HALITE_MAX_NAME_BYTES + 1], struct halite_error *err);

/* Reports damage at the cursor. */
void halite_cursor_error(const struct halite_cursor *cursor, const char *what,
                         struct halite_error *err);
#define halite_cursor_fail(...) (halite_cursor_error(__VA_ARGS__), halite_false())

#endif
