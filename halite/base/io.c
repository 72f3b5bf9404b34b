/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/base/io.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>

#include "halite/base/util.h"

#define RETRY_MAX_WAIT_US 500000

/* For an fd that someone else made non-blocking. */
static bool should_retry(int fd, short event)
{
    if (errno == EAGAIN) {
        poll(&(struct pollfd){ .fd = fd, .events = event }, 1, -1);
        return true;
    }
    return errno == EINTR;
}

static ssize_t read_fd(void *opaque, void *buffer, size_t length, struct halite_error *err)
{
    int fd = *(int *)opaque;
    ssize_t count;

    while ((count = read(fd, buffer, length)) < 0) {
        if (!should_retry(fd, POLLIN)) {
            halite_error_set_errno(err, errno, "cannot read");
            break;
        }
    }
    return count;
}

struct halite_input halite_input_from_fd(int *fd)
{
    return (struct halite_input){ .read = read_fd, .opaque = fd };
}

static bool fail_cut(struct halite_error *err)
{
    return halite_fail(err, HALITE_CORRUPT,
                       "the file is cut short; use a complete copy, or save the guest again");
}

bool halite_input_read_up_to(const struct halite_input *input, void *buffer, size_t length,
                             size_t *done, struct halite_error *err)
{
    for (*done = 0; *done < length;) {
        ssize_t count = input->read(input->opaque, (uint8_t *)buffer + *done, length - *done, err);

        if (count <= 0) {
            return count == 0;
        }
        *done += (size_t)count;
    }
    return true;
}

bool halite_input_read(const struct halite_input *input, void *buffer, size_t length,
                       struct halite_error *err)
{
    size_t done;

    return halite_input_read_up_to(input, buffer, length, &done, err) &&
           (done == length || fail_cut(err));
}

bool halite_read_at(int fd, void *buffer, size_t length, uint64_t offset, struct halite_error *err)
{
    for (size_t done = 0; done < length;) {
        ssize_t count = pread(fd, (uint8_t *)buffer + done, length - done, (off_t)(offset + done));

        if (count > 0) {
            done += (size_t)count;
        } else if (count == 0) {
            return fail_cut(err);
        } else if (errno != EINTR) {
            return halite_fail_errno(err, errno, "cannot read at offset %" PRIu64, offset + done);
        }
    }
    return true;
}

uint64_t halite_read_retry_wait_us(uint64_t failing_us)
{
    return MIN(failing_us / 2 + 1000, RETRY_MAX_WAIT_US);
}

bool halite_read_should_retry(const struct halite_error *err, uint32_t retry_ms, uint64_t *since_us)
{
    uint64_t now_us = halite_now_us();

    *since_us = *since_us ? *since_us : now_us;
    if (err->code != HALITE_IO || now_us - *since_us >= retry_ms * UINT64_C(1000)) {
        return false;
    }
    usleep(halite_read_retry_wait_us(now_us - *since_us));
    return true;
}

bool halite_write_all(int fd, const void *buffer, size_t length, struct halite_error *err)
{
    for (size_t done = 0; done < length;) {
        ssize_t count = write(fd, (const uint8_t *)buffer + done, length - done);

        if (count >= 0) {
            done += (size_t)count;
        } else if (!should_retry(fd, POLLOUT)) {
            return halite_fail_errno(err, errno, "cannot write");
        }
    }
    return true;
}

bool halite_sync(int fd, struct halite_error *err)
{
    if (fdatasync(fd) < 0 && errno != EINVAL) {
        return halite_fail_errno(err, errno, "cannot write the file to storage");
    }
    return true;
}
