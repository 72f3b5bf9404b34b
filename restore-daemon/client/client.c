/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/client/client.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>

#include "halite/base/util.h"
#include "halite/host/uffd.h"

/* A longer gap between our own polls shows a host too busy for halited to have run either. */
#define LONGEST_COUNTED_GAP_US 20000

bool halite_heartbeat_check(struct halite_heartbeat *heartbeat, bool has_beaten,
                            struct halite_error *err)
{
    uint64_t now_us = halite_now_us();
    uint64_t gap_us = MIN(now_us - heartbeat->polled_us, LONGEST_COUNTED_GAP_US);

    heartbeat->missed_us = has_beaten ? 0 : heartbeat->missed_us + gap_us;
    heartbeat->polled_us = now_us;
    heartbeat->has_begun |= has_beaten;
    uint64_t limit_ms =
        (uint64_t)heartbeat->timeout_ms * (heartbeat->has_begun ? 1 : HALITE_STARTING_TIMEOUTS);

    if (heartbeat->missed_us > limit_ms * 1000) {
        halite_error_set(err, HALITE_IO, "it was silent for %" PRIu64 " ms", limit_ms);
        err->os_errno = ETIMEDOUT;
        return false;
    }
    return true;
}

bool halite_client_expect(const struct halite_message *message, enum halite_message_type type,
                          struct halite_error *err)
{
    if (message->type == HALITE_MESSAGE_FAILURE) {
        return halite_fail(err, HALITE_UNSUPPORTED, "%s", message->failure.text);
    }
    return message->type == type ||
           halite_fail(err, HALITE_CORRUPT, "it sent an unexpected message");
}

uint32_t halite_client_pace_flags(const struct halite_engine_options *options, bool io_uring)
{
    return (options->fill ? HALITE_START_FILL : 0) |
           (options->readahead ? HALITE_START_READAHEAD : 0) |
           (options->throttle ? HALITE_START_THROTTLE : 0) | (io_uring ? HALITE_START_IO_URING : 0);
}

int halite_client_dial(const struct halite_daemon *daemon, struct halite_error *err)
{
    struct halite_address address;

    if (!halite_socket_address(daemon->socket_path, &address, err)) {
        return -1;
    }
    /* Non-blocking, so that a daemon with a full backlog is passed over at once. */
    int fd = halite_socket_connect(address, SOCK_SEQPACKET | SOCK_NONBLOCK);

    if (fd < 0) {
        halite_error_set_errno(err, errno, "cannot connect");
    }
    return fd;
}

bool halite_client_request(int socket, struct halite_message *message,
                           const struct halite_fds *sent, enum halite_message_type answer,
                           struct halite_fds *received, uint64_t timeout_ms,
                           struct halite_error *err)
{
    int limit_ms = (int)MIN(timeout_ms, INT32_MAX);

    /* If the daemon has refused us and hung up, its reason is still there to be read. */
    return (!sent || halite_message_send(socket, message, sent, limit_ms, err) ||
            err->os_errno == EPIPE) &&
           halite_message_receive(socket, message, received, limit_ms, err) &&
           halite_client_expect(message, answer, err);
}

static bool greet(struct halite_client *client, int image_fd, uint32_t timeout_ms,
                  struct halite_error *err)
{
    struct halite_message message = {
        .type = HALITE_MESSAGE_HELLO,
        .hello = { HALITE_PROTOCOL_VERSION },
    };
    struct halite_fds image = { { image_fd }, image_fd >= 0 };
    HALITE_AUTO_FDS fds = { 0 };

    if (!halite_client_request(client->socket, &message, &image, HALITE_MESSAGE_WELCOME, &fds,
                               timeout_ms, err)) {
        return false;
    }
    bool leased = message.flags & HALITE_WELCOME_LEASE;
    bool device = message.flags & HALITE_WELCOME_DEVICE;
    bool guard = message.flags & HALITE_WELCOME_GUARD;
    unsigned count = 1U + leased + device + guard;

    if (fds.count != count || message.welcome.version != HALITE_PROTOCOL_VERSION) {
        return halite_fail(err, HALITE_CORRUPT, "its answer is malformed");
    }
    client->pid = message.welcome.pid;
    client->lease_errno = (int)message.welcome.lease_errno;
    client->pidfd = take_fd(&fds.fds[0]);
    client->leased_fd = leased ? take_fd(&fds.fds[1]) : -1;
    client->device_fd = device ? take_fd(&fds.fds[1 + leased]) : -1;
    client->guard_fd = guard ? take_fd(&fds.fds[count - 1]) : -1;
    return true;
}

struct halite_client *halite_client_connect(const struct halite_daemon *daemon, int image_fd,
                                            struct halite_error *err)
{
    if (!daemon->socket_path || !*daemon->socket_path) {
        return halite_fail_null(err, HALITE_UNSUPPORTED, "no socket of halited is configured");
    }
    AUTO(halite_client) *client = halite_alloc(1, sizeof(*client), err);

    if (!client) {
        return NULL;
    }
    client->socket = client->pidfd = client->leased_fd = client->device_fd = -1;
    client->guard_fd = -1;
    if ((client->socket = halite_client_dial(daemon, err)) < 0 ||
        !greet(client, image_fd, daemon->timeout_ms, err)) {
        return halite_fail_prefix_null(err, "halited at %s", daemon->socket_path);
    }
    return TAKE(client);
}

void halite_client_free(struct halite_client *client)
{
    if (client) {
        close_fd(&client->socket);
        close_fd(&client->pidfd);
        close_fd(&client->leased_fd);
        close_fd(&client->device_fd);
        close_fd(&client->guard_fd);
        free(client);
    }
}

int halite_client_new_uffd(const struct halite_daemon *daemon, const struct halite_client *client,
                           struct halite_error *err)
{
    AUTO_CLOSE int device_fd = open(HALITE_UFFD_DEVICE, O_RDWR | O_CLOEXEC);
    AUTO(halite_client) *own = NULL;
    int uffd = device_fd >= 0 ? halite_uffd_new(device_fd, err) : -1;

    if (uffd < 0 && !client) {
        client = own = halite_client_connect(daemon, -1, err);
    }
    if (uffd < 0 && client && client->device_fd >= 0) {
        uffd = halite_uffd_new(client->device_fd, err);
    }
    return uffd >= 0 ? uffd : halite_uffd_new(-1, err);
}

int halite_client_hold_uffd(const struct halite_daemon *daemon, int uffd,
                            const struct halite_ram *ram)
{
    struct halite_error ignored; /* The guest is as safe without one. */
    AUTO_CLOSE int socket = daemon->wants_uffd_holder && daemon->socket_path
                                ? halite_client_dial(daemon, &ignored)
                                : -1;
    struct halite_message message;

    if (socket < 0 || ram->machine->block_count > HALITE_MAX_RAM_BLOCKS) {
        return -1;
    }
    message.type = HALITE_MESSAGE_HOLD_UFFD;
    message.flags = 0;
    message.hold.version = HALITE_PROTOCOL_VERSION;
    message.hold.range_count = (uint32_t)ram->machine->block_count;
    for (size_t i = 0; i < ram->machine->block_count; i++) {
        message.hold.ranges[i].address = (uintptr_t)ram->mappings[i].host;
        message.hold.ranges[i].bytes = ram->machine->blocks[i].page_count * HALITE_PAGE_BYTES;
    }
    return halite_message_send(socket, &message, &(struct halite_fds){ { uffd }, 1 }, 0, &ignored)
               ? take_fd(&socket)
               : -1;
}
