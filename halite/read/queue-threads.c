/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* One lock guards both lists. */
#include "halite/read/queue-driver.h"

#include "halite/base/util.h"

/* More than the engine ever has bulk reads in flight, so that a fault's read starts at once. */
#define THREAD_COUNT 12u

struct thread_driver {
    struct halite_queue_driver driver;
    struct halite_source *source;
    pthread_t threads[THREAD_COUNT];
    unsigned thread_count, in_flight;

    pthread_mutex_t lock;
    pthread_cond_t has_work;
    STAILQ_HEAD(reads, halite_read) waiting, finished;
    bool stopping;
};

static struct halite_read *pop(struct reads *list)
{
    struct halite_read *read = STAILQ_FIRST(list);

    if (read) {
        STAILQ_REMOVE_HEAD(list, link);
    }
    return read;
}

static void *run_reader(void *opaque)
{
    struct thread_driver *self = opaque;

    pthread_mutex_lock(&self->lock);
    while (!self->stopping) {
        struct halite_read *read = pop(&self->waiting);

        if (!read) {
            pthread_cond_wait(&self->has_work, &self->lock);
            continue;
        }
        pthread_mutex_unlock(&self->lock);
        read->result =
            halite_source_try(self->source, read->bytes + read->done, read->length - read->done,
                              read->offset + read->done, &read->error);
        pthread_mutex_lock(&self->lock);
        STAILQ_INSERT_TAIL(&self->finished, read, link);
        halite_event_signal(self->driver.ready_fd);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

static bool add_thread(struct thread_driver *self, struct halite_error *err)
{
    bool started = halite_thread_start(&self->threads[self->thread_count], "halite-read",
                                       run_reader, self, err);

    self->thread_count += started;
    return started;
}

static void submit(struct halite_queue_driver *driver, struct halite_read *read)
{
    struct thread_driver *self = (struct thread_driver *)driver;
    struct halite_error ignored; /* Then it waits for one that there is. */

    if (++self->in_flight > self->thread_count && self->thread_count < THREAD_COUNT) {
        add_thread(self, &ignored);
    }
    LOCK_GUARD(&self->lock);
    STAILQ_INSERT_TAIL(&self->waiting, read, link);
    pthread_cond_signal(&self->has_work);
}

static struct halite_read *reap(struct halite_queue_driver *driver)
{
    struct thread_driver *self = (struct thread_driver *)driver;

    pthread_mutex_lock(&self->lock);
    struct halite_read *read = pop(&self->finished);

    if (read && STAILQ_EMPTY(&self->finished)) {
        halite_event_clear(driver->ready_fd);
    }
    pthread_mutex_unlock(&self->lock);
    self->in_flight -= read != NULL;
    return read;
}

static void destroy(struct halite_queue_driver *driver)
{
    struct thread_driver *self = (struct thread_driver *)driver;

    pthread_mutex_lock(&self->lock);
    self->stopping = true;
    pthread_cond_broadcast(&self->has_work);
    pthread_mutex_unlock(&self->lock);
    while (self->thread_count) {
        pthread_join(self->threads[--self->thread_count], NULL);
    }
    pthread_cond_destroy(&self->has_work);
    pthread_mutex_destroy(&self->lock);
    close_fd(&driver->ready_fd);
    free(self);
}

struct halite_queue_driver *halite_queue_threads_new(struct halite_source *source,
                                                     struct halite_error *err)
{
    struct thread_driver *self = halite_alloc(1, sizeof(*self), err);

    if (!self) {
        return NULL;
    }
    self->driver = (struct halite_queue_driver){ submit, reap, destroy, halite_event_new(err) };
    self->source = source;
    STAILQ_INIT(&self->waiting);
    STAILQ_INIT(&self->finished);
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->has_work, NULL);
    if (self->driver.ready_fd < 0 || !add_thread(self, err)) {
        destroy(&self->driver);
        return NULL;
    }
    return &self->driver;
}
