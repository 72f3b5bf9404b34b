/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A request is an offset and a length; an empty one is the last. An answer is the request again,
 * and exactly those bytes. Answers come in any order, so that a fault's need not wait for a bulk
 * read's. Of the threads that wait for one, any one at a time receives for all.
 */
#include "halite/read/source-peer.h"

#include <errno.h>
#include <sys/socket.h>

#include "halite/base/threads.h"
#include "halite/base/util.h"

#define MAX_REQUEST_BYTES MIB

/* More than a queue has threads. */
#define SERVER_THREADS 16u

struct request {
    uint64_t offset, length;
};

struct waiter {
    struct request request;
    void *buffer;
    bool is_answered;
    struct waiter *next;
};

struct peer_source {
    struct halite_source source;

    pthread_mutex_t lock; /* For the rest, and for sending. */
    pthread_cond_t changed;
    struct waiter *waiters; /* Those whose answers have not begun. */
    bool is_receiving, is_broken;
};

struct server {
    struct halite_source *source;
    int socket;
    pthread_mutex_t receiving, sending;
    atomic_bool is_released; /* Set under `receiving`; it publishes nothing. */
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

    return halite_input_read(&input, bytes, length, IGNORE_ERROR);
}

static struct waiter *take_waiter_locked(struct peer_source *self, const struct request *request)
{
    struct waiter **link = &self->waiters;

    while (*link && memcmp(&(*link)->request, request, sizeof(*request)) != 0) {
        link = &(*link)->next;
    }
    struct waiter *waiter = *link;

    if (waiter) {
        *link = waiter->next;
    }
    return waiter;
}

/* Only this breaks the source, so no waiter leaves while its buffer is being filled. */
static void receive_answer_locked(struct peer_source *self)
{
    struct request request;

    self->is_receiving = true;
    pthread_mutex_unlock(&self->lock);
    bool good = receive_all(self->source.fd, &request, sizeof(request));

    pthread_mutex_lock(&self->lock);
    struct waiter *waiter = good ? take_waiter_locked(self, &request) : NULL;

    pthread_mutex_unlock(&self->lock);
    good = waiter && receive_all(self->source.fd, waiter->buffer, request.length);
    pthread_mutex_lock(&self->lock);
    if (good) {
        waiter->is_answered = true;
    } else {
        self->is_broken = true;
        self->waiters = NULL;
        shutdown(self->source.fd, SHUT_RDWR);
    }
    self->is_receiving = false;
    pthread_cond_broadcast(&self->changed);
}

static ssize_t read_peer(struct halite_source *source, void *buffer, size_t length, uint64_t offset,
                         struct halite_error *err)
{
    struct peer_source *self = (struct peer_source *)source;
    struct waiter waiter = { { offset, MIN(length, MAX_REQUEST_BYTES) }, .buffer = buffer };

    pthread_mutex_lock(&self->lock);
    if (!self->is_broken && send_all(source->fd, &waiter.request, sizeof(waiter.request))) {
        waiter.next = self->waiters;
        self->waiters = &waiter;
        while (!waiter.is_answered && !self->is_broken) {
            if (self->is_receiving) {
                pthread_cond_wait(&self->changed, &self->lock);
            } else {
                receive_answer_locked(self);
            }
        }
    }
    pthread_mutex_unlock(&self->lock);
    /* NOLINTBEGIN(clang-analyzer-core.StackAddressEscape): the receiver has unlinked it. */
    if (!waiter.is_answered) {
        return halite_fail_errno_fd(err, EPIPE, "cannot read from the other copy");
    }
    return (ssize_t)waiter.request.length;
    /* NOLINTEND(clang-analyzer-core.StackAddressEscape) */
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
    self->changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    return &self->source;
}

static ssize_t read_nothing(struct halite_source *source, void *buffer, size_t length,
                            uint64_t offset, struct halite_error *err)
{
    (void)source, (void)buffer, (void)length, (void)offset;
    halite_error_set_errno(err, ENOTCONN, "nothing is fetching it from its bucket");
    halite_error_advise(err, "'halite recover DOMAIN URL' does");
    return -1;
}

struct halite_source *halite_source_from_no_peer(struct halite_error *err)
{
    struct halite_source *source = halite_alloc(1, sizeof(*source), err);

    if (source) {
        *source = (struct halite_source){ .read = read_nothing, .bytes = INT64_MAX, .fd = -1 };
    }
    return source;
}

void halite_source_release_peer(struct halite_source *source)
{
    send_all(source->fd, &(struct request){ 0 }, sizeof(struct request));
}

static bool next_request(struct server *server, struct request *request)
{
    pthread_mutex_lock(&server->receiving);
    bool has_one = !server->is_released && receive_all(server->socket, request, sizeof(*request));

    if (has_one && !request->length) {
        server->is_released = true;
    }
    pthread_mutex_unlock(&server->receiving);
    return has_one && request->length;
}

static bool answer(struct server *server, struct request request, struct halite_error *err)
{
    if (request.length > MAX_REQUEST_BYTES || request.offset > server->source->bytes) {
        return halite_fail(err, HALITE_INVALID, "a request lies outside the image");
    }
    AUTO_FREE uint8_t *bytes = halite_alloc(request.length, 1, err);

    if (!bytes || !halite_source_read(server->source, bytes, request.length, request.offset, err)) {
        return false;
    }
    /* If the reader has gone, receiving will show it. */
    LOCK_GUARD(&server->sending);
    if (send_all(server->socket, &request, sizeof(request))) {
        send_all(server->socket, bytes, request.length);
    }
    return true;
}

static bool answer_all(void *opaque, const atomic_bool *stop, struct halite_error *err)
{
    struct server *server = opaque;

    for (struct request request; !*stop && next_request(server, &request);) {
        if (!answer(server, request, err)) {
            shutdown(server->socket, SHUT_RDWR);
            return false;
        }
    }
    return true;
}

bool halite_source_serve(struct halite_source *source, int socket, struct halite_error *err)
{
    struct server server = { source, socket, PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER,
                             false };
    bool is_served =
        halite_threads_run_count("halite-serve", SERVER_THREADS, answer_all, &server, err);

    return server.is_released ||
           (is_served &&
            halite_fail(err, HALITE_CANCELLED, "its reader has exited, or turned to another copy"));
}
