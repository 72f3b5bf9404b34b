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

/* How long to wait before retrying a read that has been failing for this long. */
uint64_t halite_read_retry_wait_us(uint64_t failing_us);

/*
 * After a failed read: if the storage is to blame and has been failing for less than `retry_ms`,
 * waits a little and returns true. *since_us starts as 0.
 */
bool halite_read_should_retry(const struct halite_error *err, uint32_t retry_ms,
                              uint64_t *since_us);

bool halite_write_all(int fd, const void *buffer, size_t length, struct halite_error *err);

/* fdatasync() that accepts pipes and other things that cannot be synced. */
bool halite_sync(int fd, struct halite_error *err);

#endif
