/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A request is an offset and a length, and its answer is exactly those bytes. An empty one is the
 * last. */
#include "halite/read/source-peer.h"

#include <errno.h>
#include <sys/socket.h>

#include "halite/base/util.h"

#define MAX_REQUEST_BYTES MIB

struct request {
    uint64_t offset, length;
};

struct peer_source {
    struct halite_source source;
    pthread_mutex_t lock; /* Held from a request to the end of its answer. */
};

static bool send_all(int socket, const void *bytes, size_t length)
{
    for (size_t sent = 0; sent < length;) {
        ssize_t count = send(socket, (const uint8_t *)bytes + sent, length - sent, MSG_NOSIGNAL);

        if (count < 0) {
            return false;
        }
        sent += (size_t)count;
    }
    return true;
}

static bool receive_all(int socket, void *bytes, size_t length)
{
    struct halite_input input = halite_input_from_fd(&socket);
    struct halite_error ignored;

    return halite_input_read(&input, bytes, length, &ignored);
}

static ssize_t read_peer(struct halite_source *source, void *buffer, size_t length, uint64_t offset,
                         struct halite_error *err)
{
    struct peer_source *self = (struct peer_source *)source;
    struct request request = { offset, MIN(length, MAX_REQUEST_BYTES) };

    pthread_mutex_lock(&self->lock);
    bool good = send_all(source->fd, &request, sizeof(request)) &&
                receive_all(source->fd, buffer, request.length);

    pthread_mutex_unlock(&self->lock);
    if (!good) {
        halite_error_set_errno(err, EPIPE, "cannot read from the other copy");
        return -1;
    }
    return (ssize_t)request.length;
}

struct halite_source *halite_source_from_peer(int socket, uint64_t bytes, uint32_t retry_ms,
                                              struct halite_error *err)
{
    struct peer_source *self = halite_alloc(1, sizeof(*self), err);

    if (!self) {
        close(socket);
        return NULL;
    }
    self->source.read = read_peer;
    self->source.bytes = bytes;
    self->source.retry_ms = retry_ms;
    self->source.fd = socket;
    self->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    return &self->source;
}

void halite_source_release_peer(struct halite_source *source)
{
    send_all(source->fd, &(struct request){ 0 }, sizeof(struct request));
}

bool halite_source_serve(struct halite_source *source, int socket, struct halite_error *err)
{
    AUTO_FREE uint8_t *bytes = halite_alloc(MAX_REQUEST_BYTES, 1, err);
    struct request request;

    if (!bytes) {
        return false;
    }
    while (receive_all(socket, &request, sizeof(request))) {
        if (!request.length) {
            return true;
        }
        if (request.length > MAX_REQUEST_BYTES || request.offset > source->bytes) {
            return halite_fail(err, HALITE_INVALID, "a request lies outside the image");
        }
        if (!halite_source_read(source, bytes, request.length, request.offset, err)) {
            return false;
        }
        if (!send_all(socket, bytes, request.length)) {
            break;
        }
    }
    return halite_fail(err, HALITE_CANCELLED, "its reader has exited, or turned to another copy");
}
