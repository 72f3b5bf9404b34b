/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Fills RAM with an engine in this process. It waits out what a worker would not, can change to
 * another copy of the image, and alone can move in huge pages or keep memory packed.
 */
#include <errno.h>
#include <poll.h>

#include "halite/base/util.h"
#include "restore-daemon/client/backend.h"
#include "restore-daemon/engine/suspension.h"

#define PACKED_TICK_MS 250
/* Later faults say little of what a guest needs first, and there may be no end to them. */
#define PACKED_LEARNING_US 5000000
#define STUCK_US 2000000

static struct halite_queue *new_queue(struct halite_restore *restore, struct halite_error *err)
{
    return halite_queue_new(halite_backend_source(restore), restore->options.io_uring, err);
}

static bool start_engine(struct halite_restore *restore, int uffd, struct halite_error *err)
{
    restore->options.engine.hand_over = false;
    struct halite_engine_options options = restore->options.engine;
    struct halite_uffd_ram ram = { restore->ram.machine, restore->ram.addresses, uffd };
    struct halite_queue *queue = new_queue(restore, err);

    options.record = restore->shared_status.draft.recording;
    if (restore->wanted_whole) {
        options.unpack = HALITE_UNPACK_AT_ONCE;
    }
    /* A fault on hugetlb RAM may have to wait for a pool, and so may a discard. */
    bool demotes = options.stage && !halite_ram_is_hugetlb(&restore->claimed) &&
                   options.unpack == HALITE_UNPACK_AT_ONCE;

    options.demote = demotes ? halite_thread_demote : NULL;
    restore->engine =
        queue ? halite_engine_start(restore->reader, queue, ram, &options, err) : NULL;
    return restore->engine;
}

bool halite_local_start(struct halite_restore *restore, struct halite_error *err)
{
    halite_client_free(TAKE(restore->client));
    return start_engine(restore, restore->ram.uffd, err);
}

enum halite_fill halite_local_take_over(struct halite_restore *restore, const char *from, int uffd,
                                        struct halite_error *cause)
{
    struct halite_restore_status *draft = &restore->shared_status.draft;

    if (restore->was_offered) {
        halite_error_set(cause, HALITE_CANCELLED, "another copy of the image was offered");
        restore->options.engine.patience = HALITE_WAIT_FOR_ANYTHING;
    }
    /* Submitting to io_uring can itself wait for a disk that hangs, and may be what stopped it. */
    restore->options.io_uring &= cause->os_errno != ETIMEDOUT;
    restore->shared_status.earlier = draft->stats;
    draft->in_daemon = draft->is_warming = false;
    draft->daemon_error = *cause;
    halite_error_prefix(&draft->daemon_error, "QEMU took over from halited's %s", from);
    restore->options.warn(draft->daemon_error.message);
    halite_backend_publish(restore);
    return start_engine(restore, uffd, cause) ? HALITE_FILL_RUNNING : HALITE_FILL_FATAL;
}

static void switch_source(struct halite_restore *restore)
{
    struct halite_error err;
    struct halite_queue *queue = new_queue(restore, &err);

    if (queue) {
        halite_engine_switch(restore->engine, queue);
    } else {
        halite_source_free(TAKE(restore->copy));
        halite_backend_warn(restore, "cannot change to another copy of the image", err);
    }
}

static void wait_for_engine(struct halite_restore *restore)
{
    int event_fd = halite_engine_event_fd(restore->engine);

    /* Faults that a worker took and never answered come again. Until it has gone, it takes more. */
    if (restore->old_worker_pidfd >= 0) {
        bool gone = poll(&(struct pollfd){ restore->old_worker_pidfd, POLLIN, 0 }, 1, 0) > 0;

        halite_uffd_for_all(&restore->ram, halite_uffd_wake);
        if (gone) {
            close_fd(&restore->old_worker_pidfd);
        }
    }
    if (restore->shared_status.draft.is_packed) {
        struct pollfd fds[] = { { restore->wake_fd, POLLIN, 0 }, { event_fd, POLLIN, 0 } };

        poll(fds, ARRAY_COUNT(fds), PACKED_TICK_MS);
        halite_event_clear(restore->wake_fd);
    } else if (halite_backend_wait(restore, event_fd, -1)) {
        switch_source(restore);
    }
    halite_event_clear(event_fd);
}

/*
 * Loading the devices touches RAM. A guest that has not run loses nothing if its restore fails, and
 * whoever starts it would otherwise wait for ever.
 */
static bool cannot_start(const struct halite_restore *restore,
                         const struct halite_engine_status *status)
{
    return status->state == HALITE_ENGINE_DAMAGED && status->waiting &&
           !restore->shared_status.start_us && !halite_reader_info(restore->reader)->is_index_only;
}

enum halite_fill halite_local_poll(struct halite_restore *restore, struct halite_error *err)
{
    const struct halite_restore_status *draft = &restore->shared_status.draft;
    struct halite_suspension *suspension = halite_engine_suspension(restore->engine);
    struct halite_engine_status status;

    wait_for_engine(restore);
    if (restore->wanted_whole) {
        halite_engine_unpack(restore->engine);
    }
    if (suspension) {
        halite_suspension_expect(suspension, restore->save_is_near);
    }
    if (restore->hurried) {
        halite_engine_hurry(restore->engine);
    } else if (draft->recording && !halite_window_is_open(&restore->window)) {
        halite_engine_stop_recording(restore->engine);
    }
    halite_engine_status(restore->engine, &status, &restore->touches);
    if (status.state == HALITE_ENGINE_FATAL || cannot_start(restore, &status)) {
        *err = status.error;
        return HALITE_FILL_FATAL;
    }
    if (!restore->pulse_us || status.pulse != restore->pulse) {
        restore->pulse = status.pulse;
        restore->pulse_us = halite_now_us();
    }
    status.waiting |= halite_now_us() - restore->pulse_us > STUCK_US;
    if (draft->is_packed && halite_now_us() - restore->packed_us > PACKED_LEARNING_US) {
        restore->touches.count = 0;
    }
    halite_backend_report(restore, &status, &restore->touches);
    if (status.state == HALITE_ENGINE_DONE) {
        return HALITE_FILL_DONE;
    }
    /* A worker that is frozen could yet swallow a fault, or undo a discard. */
    if (status.has_all && restore->old_worker_pidfd >= 0) {
        restore->wanted_whole = true;
        return HALITE_FILL_RUNNING;
    }
    return status.has_all ? HALITE_FILL_PACKED : HALITE_FILL_RUNNING;
}

void halite_local_stop(struct halite_restore *restore)
{
    halite_engine_free(TAKE(restore->engine));
}

const struct halite_backend halite_backend_local = {
    .start = halite_local_start,
    .poll = halite_local_poll,
    .stop = halite_local_stop,
};
