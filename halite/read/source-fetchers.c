/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Fetchers wait in the listener's backlog. A reader that finds none at work takes the next. */
#include "halite/read/source-fetchers.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <sys/stat.h>

#include "halite/base/fds.h"
#include "halite/base/util.h"
#include "halite/read/source-peer.h"

#define TICK_MS 100

/* Its fd is the listener. */
struct fetchers_source {
    struct halite_source source;

    pthread_mutex_t lock;       /* For the rest. It is held while a fetcher is awaited. */
    struct halite_source *peer; /* Or NULL. */
    uint64_t deadline_us;       /* For the first. */
};

bool halite_fetchers_name(int fd, struct halite_fetchers_name *name, struct halite_error *err)
{
    struct stat file;

    if (fstat(fd, &file) < 0) {
        return halite_fail_errno(err, errno, "cannot examine the image");
    }
    snprintf(name->text, sizeof(name->text), "%" PRIx64 "-%" PRIx64 "-%" PRIx64 "-%" PRIx64,
             (uint64_t)file.st_dev, (uint64_t)file.st_ino, (uint64_t)file.st_mtim.tv_sec,
             (uint64_t)file.st_mtim.tv_nsec);
    return true;
}

static struct halite_address address_of(const char *name)
{
    return halite_abstract_address("halite/fetchers/%s", name);
}

/* Returns a reference. */
static struct halite_source *await_peer(struct fetchers_source *self, struct halite_error *err)
{
    LOCK_GUARD(&self->lock);
    while (!self->peer) {
        AUTO_CLOSE int socket = accept4(self->source.fd, NULL, NULL, SOCK_CLOEXEC);

        if (socket >= 0 && halite_socket_peer(socket).uid == 0) {
            self->peer = halite_source_from_peer(take_fd(&socket), self->source.bytes, 0, err);
            self->deadline_us = UINT64_MAX;
        } else if (halite_now_us() > self->deadline_us) {
            return halite_fail_null(err, HALITE_IO, "nothing is fetching it from its bucket");
        } else {
            poll(&(struct pollfd){ self->source.fd, POLLIN, 0 }, 1, TICK_MS);
        }
    }
    return halite_source_ref(self->peer);
}

static ssize_t read_fetched(struct halite_source *source, void *buffer, size_t length,
                            uint64_t offset, struct halite_error *err)
{
    struct fetchers_source *self = (struct fetchers_source *)source;

    for (;;) {
        AUTO(halite_source) *peer = await_peer(self, err);
        ssize_t count = peer ? peer->read(peer, buffer, length, offset, err) : -1;

        if (!peer || count >= 0) {
            return count;
        }
        LOCK_GUARD(&self->lock);
        if (self->peer == peer) {
            halite_source_free(TAKE(self->peer));
        }
    }
}

struct halite_source *halite_source_from_fetchers(const char *name, uint32_t first_ms,
                                                  struct halite_error *err)
{
    if (geteuid() != 0) {
        return halite_fail_null(err, HALITE_UNSUPPORTED,
                                "memory from a bucket is shared only if halited runs as root");
    }
    AUTO_CLOSE int listener = halite_socket_listen(address_of(name), SOCK_STREAM | SOCK_NONBLOCK);

    if (listener < 0) {
        return halite_fail_errno_null(err, errno, "cannot listen for memory from the bucket");
    }
    struct fetchers_source *self = halite_alloc(1, sizeof(*self), err);

    if (!self) {
        return NULL;
    }
    self->source.read = read_fetched;
    self->source.bytes = INT64_MAX;
    self->source.fd = take_fd(&listener);
    self->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    self->deadline_us = halite_now_us() + first_ms * UINT64_C(1000);
    return &self->source;
}

int halite_fetchers_connect(const char *name)
{
    /* Non-blocking at first, since anyone can fill the backlog. */
    AUTO_CLOSE int socket = halite_socket_connect(address_of(name), SOCK_STREAM | SOCK_NONBLOCK);

    return socket >= 0 && halite_socket_peer(socket).uid == 0 && fcntl(socket, F_SETFL, 0) == 0
               ? take_fd(&socket)
               : -1;
}
