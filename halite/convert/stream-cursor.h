/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Buffered reading of big-endian fields from a file. Running out of file is HALITE_CORRUPT. Failure
 * is sticky: the first error stands, and every later result is false, 0 or "".
 */
#ifndef HALITE_STREAM_CURSOR_H
#define HALITE_STREAM_CURSOR_H

#include "halite/guest/machine.h"

#define HALITE_CURSOR_BUFFER_BYTES ((size_t)256 * 1024)

struct halite_cursor {
    int fd;
    uint64_t position;
    uint64_t end;
    struct halite_error *err;
    bool failed;

    char name[HALITE_MAX_NAME_BYTES + 1];
    uint64_t buffer_start;
    size_t buffer_length;
    uint8_t buffer[HALITE_CURSOR_BUFFER_BYTES];
};

bool halite_cursor_skip(struct halite_cursor *in, uint64_t length);

/* An integer of 1 to 8 bytes. To peek is to leave it unread. */
uint64_t halite_cursor_peek(struct halite_cursor *in, size_t length);
uint64_t halite_cursor_number(struct halite_cursor *in, size_t length);

/* A length of `length_bytes` bytes, then text of that length. Valid until the next name is read. */
const char *halite_cursor_name(struct halite_cursor *in, size_t length_bytes);

/* These return false. The second reports damage at the cursor. */
bool halite_cursor_fail(struct halite_cursor *in, enum halite_code code, const char *format, ...)
    HALITE_PRINTF(3);
bool halite_cursor_damaged(struct halite_cursor *in, const char *what);

#endif
