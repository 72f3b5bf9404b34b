/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/base/io.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>

#include "halite/base/util.h"

/* For an fd that someone else made non-blocking. */
static bool wait_until_ready(int fd, short event)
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
        if (!wait_until_ready(fd, POLLIN)) {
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
           (done == length || halite_fail_cut(err));
}

bool halite_read_at(int fd, void *buffer, size_t length, uint64_t offset, struct halite_error *err)
{
    for (size_t done = 0; done < length;) {
        ssize_t count = pread(fd, (uint8_t *)buffer + done, length - done, (off_t)(offset + done));

        if (count > 0) {
            done += (size_t)count;
        } else if (count == 0) {
            return halite_fail_cut(err);
        } else if (errno != EINTR) {
            return halite_fail_errno(err, errno, "cannot read at offset %" PRIu64, offset + done);
        }
    }
    return true;
}

bool halite_read_text(const char *path, char *text, size_t size)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t count = fd >= 0 ? read(fd, text, size - 1) : 0;

    text[MAX(count, 0)] = '\0';
    return count > 0;
}

bool halite_write_all(int fd, const void *buffer, size_t length, struct halite_error *err)
{
    for (size_t done = 0; done < length;) {
        ssize_t count = write(fd, (const uint8_t *)buffer + done, length - done);

        if (count >= 0) {
            done += (size_t)count;
        } else if (!wait_until_ready(fd, POLLOUT)) {
            return halite_fail_errno(err, errno, "cannot write");
        }
    }
    return true;
}

bool halite_write_at(int fd, const void *buffer, size_t length, uint64_t offset,
                     struct halite_error *err)
{
    for (size_t done = 0; done < length;) {
        ssize_t count =
            pwrite(fd, (const uint8_t *)buffer + done, length - done, (off_t)(offset + done));

        if (count >= 0) {
            done += (size_t)count;
        } else if (errno != EINTR) {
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
