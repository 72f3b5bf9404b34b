/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/read/queue.h"

#include <poll.h>

#include "halite/base/util.h"
#include "halite/read/queue-driver.h"

struct halite_queue {
    struct halite_source *source;
    struct halite_queue_driver *driver;
    unsigned in_flight;
};

struct halite_queue *halite_queue_new(struct halite_source *source, bool io_uring,
                                      struct halite_error *err)
{
    AUTO_FREE struct halite_queue *queue = halite_alloc(1, sizeof(*queue), err);

    if (!queue) {
        return NULL;
    }
    if (io_uring && source->is_file) {
        queue->driver = halite_queue_uring_new(source, err);
    }
    if (!queue->driver && !(queue->driver = halite_queue_threads_new(source, err))) {
        return NULL;
    }
    halite_source_expect_random(source);
    queue->source = halite_source_ref(source);
    return TAKE(queue);
}

static void *drain_and_free(void *opaque)
{
    struct halite_queue *queue = opaque;

    while (queue->in_flight) {
        struct halite_read *read = queue->driver->reap(queue->driver);

        if (read) {
            queue->in_flight--;
            free(read);
        } else {
            poll(&(struct pollfd){ queue->driver->ready_fd, POLLIN, 0 }, 1, -1);
        }
    }
    queue->driver->destroy(queue->driver);
    halite_source_free(queue->source);
    free(queue);
    return NULL;
}

void halite_queue_free(struct halite_queue *queue)
{
    pthread_t thread;

    if (!queue) {
        return;
    }
    if (queue->in_flight &&
        halite_thread_start(&thread, "halite-drain", drain_and_free, queue, IGNORE_ERROR)) {
        pthread_detach(thread);
    } else {
        drain_and_free(queue);
    }
}

int halite_queue_ready_fd(const struct halite_queue *queue)
{
    return queue->driver->ready_fd;
}

const struct halite_read *halite_queue_submit(struct halite_queue *queue, uint64_t offset,
                                              uint32_t length, bool bulk)
{
    struct halite_read *read =
        queue->in_flight < HALITE_QUEUE_DEPTH ? malloc(sizeof(*read) + length) : NULL;

    if (read) {
        *read = (struct halite_read){ .offset = offset, .length = length, .bulk = bulk };
        queue->in_flight++;
        queue->driver->submit(queue->driver, read);
    }
    return read;
}

struct halite_read *halite_queue_reap(struct halite_queue *queue)
{
    for (struct halite_read *read;
         queue->in_flight && (read = queue->driver->reap(queue->driver));) {
        read->done += (uint32_t)MAX(read->result, 0);
        if (read->result > 0 && read->done < read->length) {
            queue->driver->submit(queue->driver, read);
            continue;
        }
        if (read->result == 0) {
            halite_error_set(&read->error, HALITE_CORRUPT, "the image has been cut short");
        }
        queue->in_flight--;
        return read;
    }
    return NULL;
}
