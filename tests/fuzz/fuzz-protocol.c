/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * One message crosses a socket pair, with as many fds as the input's first byte says. If it is
 * accepted its counts stay within what arrived, and it is sent on unchanged. No fd leaks.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>

#include "restore-daemon/common/protocol.h"
#include "tests/fuzz/fuzz.h"

enum {
    MAX_SENT_FDS = HALITE_MAX_FDS + 4,
    WATCHED_FDS = 3 * MAX_SENT_FDS
};

static bool send_raw(int socket, const uint8_t *data, size_t size, unsigned fd_count)
{
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(MAX_SENT_FDS * sizeof(int))];
    } control = { .bytes = { 0 } };
    struct iovec vector = { (void *)data, size };
    struct msghdr header = { .msg_iov = &vector, .msg_iovlen = 1 };

    if (fd_count) {
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        control.header.cmsg_len = CMSG_LEN(fd_count * sizeof(int));
        for (unsigned i = 0; i < fd_count; i++) {
            memcpy(CMSG_DATA(&control.header) + i * sizeof(int), &(int){ STDERR_FILENO },
                   sizeof(int));
        }
        header.msg_control = &control;
        header.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
    }
    return sendmsg(socket, &header, MSG_DONTWAIT) >= 0;
}

static void require_within(const struct halite_message *message, size_t size)
{
    if (message->type == HALITE_MESSAGE_START) {
        require(message->start.block_count <= HALITE_MAX_RAM_BLOCKS);
        require((const char *)&message->start.addresses[message->start.block_count] ==
                (const char *)message + size);
    } else if (message->type == HALITE_MESSAGE_STATUS) {
        require(message->status.touch_count <= HALITE_MESSAGE_TOUCHES);
        require((const char *)&message->status.touches[message->status.touch_count] ==
                (const char *)message + size);
    } else if (message->type == HALITE_MESSAGE_FAILURE) {
        require(memchr(message->failure.text, '\0', sizeof(message->failure.text)));
    }
}

static void exchange(const int ends[2], const uint8_t *data, size_t size, unsigned fd_count)
{
    static struct halite_message first, second;
    HALITE_AUTO_FDS fds = { 0 };
    struct halite_error err;

    /* What an earlier message left in the buffer must not matter. */
    memset(&first, 0xff, sizeof(first));
    if (!send_raw(ends[0], data, size, fd_count) ||
        !halite_message_receive(ends[1], &first, &fds, 0, &err)) {
        return;
    }
    require(fds.count == MIN(fd_count, HALITE_MAX_FDS));
    require_within(&first, size);
    require(halite_message_send(ends[1], &first, &fds, 0, &err));
    require(halite_message_receive(ends[0], &second, NULL, 0, &err));
    require(memcmp((const char *)&first, (const char *)&second, size) == 0);
}

/* New fds take the lowest numbers that are free. */
static unsigned count_open_fds(void)
{
    unsigned count = 0;

    for (int fd = 0; fd < WATCHED_FDS; fd++) {
        count += fcntl(fd, F_GETFD) >= 0;
    }
    return count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    unsigned before = count_open_fds();
    int ends[2];

    require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0);
    if (size) {
        exchange(ends, data + 1, size - 1, data[0] % (MAX_SENT_FDS + 1));
    }
    close(ends[0]);
    close(ends[1]);
    require(count_open_fds() == before);
    return 0;
}
