/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/base/fds.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "halite/base/util.h"

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(HALITE_MAX_FDS * sizeof(int))];
};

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

bool halite_packet_send(int socket, const void *bytes, size_t length, const struct halite_fds *fds,
                        int timeout_ms, struct halite_error *err)
{
    uint64_t deadline_us = halite_now_us() + timeout_ms * UINT64_C(1000);
    struct iovec vector = { (void *)bytes, length };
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
            if (fds && fds->count < HALITE_MAX_FDS) {
                fds->fds[fds->count++] = fd;
            } else {
                close(fd);
            }
        }
    }
}

bool halite_packet_receive(int socket, void *bytes, size_t *length, struct halite_fds *fds,
                           int timeout_ms, struct halite_error *err)
{
    uint64_t deadline_us = halite_now_us() + timeout_ms * UINT64_C(1000);
    struct iovec vector = { bytes, *length };
    union control control;
    struct msghdr header = {
        .msg_iov = &vector,
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = sizeof(control),
    };
    ssize_t count;

    /* A peer that closes with messages unread causes one ECONNRESET, ahead of its last words. */
    while ((count = recvmsg(socket, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC)) < 0) {
        if (errno != ECONNRESET && !wait_to_retry(socket, POLLIN, deadline_us)) {
            return halite_fail_errno(err, errno, "cannot receive a message");
        }
    }
    take_fds(&header, fds);
    if (!count) {
        return halite_fail(err, HALITE_CANCELLED, "the other process has closed the connection");
    }
    *length = header.msg_flags & MSG_TRUNC ? 0 : (size_t)count;
    return true;
}

struct halite_address halite_abstract_address(const char *format, ...)
{
    struct halite_address address = { .un.sun_family = AF_UNIX };
    char *name = address.un.sun_path + 1;
    va_list args;

    va_start(args, format);
    vsnprintf(name, sizeof(address.un.sun_path) - 1, format, args);
    va_end(args);
    address.length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name);
    return address;
}

bool halite_socket_address(const char *path, struct halite_address *address,
                           struct halite_error *err)
{
    size_t length = strlen(path);

    *address = (struct halite_address){ .un.sun_family = AF_UNIX, .length = sizeof(address->un) };
    if (!length || length >= sizeof(address->un.sun_path)) {
        return halite_fail(err, HALITE_INVALID, "a socket's path must have 1 to %zu bytes",
                           sizeof(address->un.sun_path) - 1);
    }
    memcpy(address->un.sun_path, path, length);
    return true;
}

int halite_socket_listen(struct halite_address address, int type)
{
    AUTO_CLOSE int fd = socket(AF_UNIX, type | SOCK_CLOEXEC, 0);

    return fd >= 0 && bind(fd, (struct sockaddr *)&address.un, address.length) == 0 &&
                   listen(fd, SOMAXCONN) == 0
               ? take_fd(&fd)
               : -1;
}

int halite_socket_connect(struct halite_address address, int type)
{
    AUTO_CLOSE int fd = socket(AF_UNIX, type | SOCK_CLOEXEC, 0);

    return fd >= 0 && connect(fd, (struct sockaddr *)&address.un, address.length) == 0
               ? take_fd(&fd)
               : -1;
}

struct ucred halite_socket_peer(int socket)
{
    struct ucred peer = { 0, (uid_t)-1, (gid_t)-1 };

    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) });
    return peer;
}
