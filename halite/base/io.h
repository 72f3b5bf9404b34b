/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Whole reads and writes. */
#ifndef HALITE_IO_H
#define HALITE_IO_H

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include "halite/base/error.h"

/* Bytes that can be read once, front to back. */
struct halite_input {
    /* Returns the count read, which is 0 only at the end, or -1. */
    ssize_t (*read)(void *opaque, void *buffer, size_t length, struct halite_error *err);
    void *opaque;
};

/* Reads from the position of *fd, which must outlive the result. */
struct halite_input halite_input_from_fd(int *fd);

/* Stops early only at the end of the input, and says how much it read. */
bool halite_input_read_up_to(const struct halite_input *input, void *buffer, size_t length,
                             size_t *done, struct halite_error *err);

/* These two report a premature end as HALITE_CORRUPT. */
bool halite_input_read(const struct halite_input *input, void *buffer, size_t length,
                       struct halite_error *err);
bool halite_read_at(int fd, void *buffer, size_t length, uint64_t offset, struct halite_error *err);

#define halite_fail_cut(err)                                                                       \
    halite_fail(err, HALITE_CORRUPT,                                                               \
                "the file is cut short; use a complete copy, or save the guest again")

/* One read of a file of /proc or /sys, as a string, which is empty on failure. */
bool halite_read_text(const char *path, char *text, size_t size);

bool halite_write_all(int fd, const void *buffer, size_t length, struct halite_error *err);
bool halite_write_at(int fd, const void *buffer, size_t length, uint64_t offset,
                     struct halite_error *err);

/* fdatasync() that accepts pipes and other things that cannot be synced. */
bool halite_sync(int fd, struct halite_error *err);

#endif
