/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/common/protocol.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "halite/base/util.h"

#define END_OF(field)                                                                              \
    (offsetof(struct halite_message, field) + sizeof(((struct halite_message *)0)->field))

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(HALITE_MESSAGE_FDS * sizeof(int))];
};

/* What the message takes on the wire, or 0 if it is not one. */
static size_t message_length(const struct halite_message *message)
{
    switch (message->type) {
    case HALITE_MESSAGE_HELLO:
        return END_OF(hello);
    case HALITE_MESSAGE_WELCOME:
        return END_OF(welcome);
    case HALITE_MESSAGE_START:
        return message->start.block_count > HALITE_MAX_RAM_BLOCKS
                   ? 0
                   : END_OF(start.block_count) + message->start.block_count * sizeof(uint64_t);
    case HALITE_MESSAGE_STATUS:
        return message->status.touch_count > HALITE_MESSAGE_TOUCHES
                   ? 0
                   : END_OF(status.touch_count) +
                         message->status.touch_count * sizeof(struct halite_touch);
    case HALITE_MESSAGE_STOP_RECORDING:
    case HALITE_MESSAGE_HURRY:
        return END_OF(flags);
    case HALITE_MESSAGE_FAILURE:
        return END_OF(failure);
    default:
        return 0;
    }
}

/* Checks a message of which `length` bytes arrived, and ends its text. */
static bool check_message(struct halite_message *message, size_t length, struct halite_error *err)
{
    /* So that the counts of a short message are not left over from another. */
    if (length < END_OF(status.touch_count)) {
        memset((char *)message + length, 0, END_OF(status.touch_count) - length);
    }
    if (!length || length != message_length(message)) {
        return halite_fail(err, HALITE_CORRUPT, "a message is malformed");
    }
    if (message->type == HALITE_MESSAGE_FAILURE) {
        message->failure.text[sizeof(message->failure.text) - 1] = 0;
    }
    return true;
}

void halite_fds_clear(struct halite_fds *fds)
{
    while (fds->count) {
        close_fd(&fds->fds[--fds->count]);
    }
}

/* After a call that failed with errno, waits until it is worth making again. */
static bool wait_to_retry(int socket, short event, uint64_t deadline_us)
{
    uint64_t now_us = halite_now_us();

    if (errno != EAGAIN && errno != EINTR) {
        return false;
    }
    if (now_us >= deadline_us) {
        errno = ETIMEDOUT;
        return false;
    }
    poll(&(struct pollfd){ socket, event, 0 }, 1, (int)DIV_UP(deadline_us - now_us, 1000));
    return true;
}

bool halite_message_send(int socket, const struct halite_message *message,
                         const struct halite_fds *fds, int timeout_ms, struct halite_error *err)
{
    uint64_t deadline_us = halite_now_us() + timeout_ms * UINT64_C(1000);
    struct iovec vector = { (void *)message, message_length(message) };
    struct msghdr header = { .msg_iov = &vector, .msg_iovlen = 1 };
    union control control = { .bytes = { 0 } };

    if (fds && fds->count) {
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        control.header.cmsg_len = CMSG_LEN(fds->count * sizeof(int));
        memcpy(CMSG_DATA(&control.header), fds->fds, fds->count * sizeof(int));
        header.msg_control = &control;
        header.msg_controllen = CMSG_SPACE(fds->count * sizeof(int));
    }
    while (sendmsg(socket, &header, MSG_DONTWAIT | MSG_NOSIGNAL) < 0) {
        if (!wait_to_retry(socket, POLLOUT, deadline_us)) {
            return halite_fail_errno(err, errno, "cannot send a message");
        }
    }
    return true;
}

static void take_fds(struct msghdr *header, struct halite_fds *fds)
{
    for (struct cmsghdr *part = CMSG_FIRSTHDR(header); part; part = CMSG_NXTHDR(header, part)) {
        bool rights = part->cmsg_level == SOL_SOCKET && part->cmsg_type == SCM_RIGHTS;

        for (size_t at = 0; rights && CMSG_LEN(at) < part->cmsg_len; at += sizeof(int)) {
            int fd;

            memcpy(&fd, CMSG_DATA(part) + at, sizeof(fd));
            if (fds && fds->count < HALITE_MESSAGE_FDS) {
                fds->fds[fds->count++] = fd;
            } else {
                close(fd);
            }
        }
    }
}

bool halite_message_receive(int socket, struct halite_message *message, struct halite_fds *fds,
                            int timeout_ms, struct halite_error *err)
{
    uint64_t deadline_us = halite_now_us() + timeout_ms * UINT64_C(1000);
    struct iovec vector = { message, sizeof(*message) };
    union control control;
    struct msghdr header = {
        .msg_iov = &vector,
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = sizeof(control),
    };
    ssize_t length;

    /* A peer that closes with messages unread causes one ECONNRESET, ahead of its last words. */
    while ((length = recvmsg(socket, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC)) < 0) {
        if (errno != ECONNRESET && !wait_to_retry(socket, POLLIN, deadline_us)) {
            return halite_fail_errno(err, errno, "cannot receive a message");
        }
    }
    take_fds(&header, fds);
    if (!length) {
        return halite_fail(err, HALITE_CANCELLED, "the other side has gone");
    }
    return check_message(message, header.msg_flags & MSG_TRUNC ? 0 : (size_t)length, err);
}

bool halite_socket_address(const char *path, struct sockaddr_un *address, struct halite_error *err)
{
    size_t length = strlen(path);

    *address = (struct sockaddr_un){ .sun_family = AF_UNIX };
    if (!length || length >= sizeof(address->sun_path)) {
        return halite_fail(err, HALITE_INVALID, "a socket's path must have 1 to %zu bytes",
                           sizeof(address->sun_path) - 1);
    }
    memcpy(address->sun_path, path, length);
    return true;
}
