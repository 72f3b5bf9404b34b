/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/job/relay.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>

#include "halite/base/io.h"

enum {
    BUFFER_BYTES = 1 << 20
};

struct relay {
    int file, stop;
    pthread_t thread;
    bool started;

    /* The thread's, until it is joined. */
    int pipe;
    struct halite_error error;
    char buffer[BUFFER_BYTES];
};

/* Returns false at the end. Stopping counts only once the pipe is empty. */
static bool copy_some(struct relay *relay)
{
    struct pollfd events[] = { { relay->pipe, POLLIN, 0 }, { relay->stop, POLLIN, 0 } };

    if (poll(events, ARRAY_COUNT(events), -1) < 0) {
        return errno == EINTR || halite_fail_errno(&relay->error, errno, "cannot wait for QEMU");
    }
    ssize_t count = read(relay->pipe, relay->buffer, BUFFER_BYTES);

    if (count < 0 && errno == EAGAIN) {
        return !events[1].revents;
    }
    if (count < 0) {
        return halite_fail_errno(&relay->error, errno, "cannot read from QEMU");
    }
    return count > 0 && halite_write_all(relay->file, relay->buffer, count, &relay->error);
}

static void *copy(void *opaque)
{
    struct relay *relay = opaque;

    while (copy_some(relay)) {
    }
    close_fd(&relay->pipe);
    return NULL;
}

struct relay *relay_start(int file, int *pipe_fd, struct halite_error *err)
{
    AUTO(relay) *relay = halite_alloc(1, sizeof(*relay), err);
    int ends[2];

    if (!relay) {
        return NULL;
    }
    relay->file = file;
    relay->pipe = -1;
    if ((relay->stop = halite_event_new(err)) < 0) {
        return NULL;
    }
    if (pipe2(ends, O_CLOEXEC) < 0) {
        return halite_fail_errno_null(err, errno, "cannot make a pipe");
    }
    relay->pipe = ends[0];
    *pipe_fd = ends[1];
    fcntl(relay->pipe, F_SETFL, O_NONBLOCK);
    fcntl(relay->pipe, F_SETPIPE_SZ, BUFFER_BYTES);
    relay->started = halite_thread_start(&relay->thread, "relay", copy, relay, err);
    return relay->started ? TAKE(relay) : NULL;
}

static void stop(struct relay *relay)
{
    if (relay->started) {
        halite_event_signal(relay->stop);
        pthread_join(relay->thread, NULL);
        relay->started = false;
    }
}

bool relay_finish(struct relay *relay, struct halite_error *err)
{
    stop(relay);
    if (relay->error.code != HALITE_OK) {
        *err = relay->error;
    }
    return relay->error.code == HALITE_OK;
}

void relay_free(struct relay *relay)
{
    if (relay) {
        stop(relay);
        close_fd(&relay->pipe);
        close_fd(&relay->stop);
        free(relay);
    }
}
