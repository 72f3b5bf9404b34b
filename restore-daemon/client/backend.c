/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/client/backend.h"

#include <poll.h>

#include "halite/base/util.h"
#include "halite/read/fd-server.h"
#include "halite/read/source-peer.h"

#define TICK_MS 10

bool halite_backend_open_ancestors(struct halite_restore *restore, int fd, struct halite_error *err)
{
    if (!halite_fd_server_get_ancestors(fd, restore->reader, err)) {
        return false;
    }
    /* Again, for the ancestors. A worker shares their descriptions. */
    halite_source_expect_random(restore->source);
    return true;
}

/* Returns another copy of the image, if the caller offers one. */
static struct halite_source *answer_control_socket(struct halite_restore *restore)
{
    const struct halite_image_info *info = halite_reader_info(restore->reader);
    struct halite_control_report report;
    struct halite_error ignored; /* The caller sees us hang up. */

    halite_shared_status_report(&restore->shared_status, info, &report);
    bool is_fetcher, wants_fetcher = info->is_index_only && !restore->copy;
    int socket = halite_control_answer(restore->control_fd, &report, wants_fetcher, &is_fetcher);

    if (socket >= 0 && !is_fetcher) {
        restore->was_offered = true;
        restore->hurried = true;
    }
    return socket < 0 ? NULL : halite_source_from_peer(socket, info->image_bytes, 0, &ignored);
}

bool halite_backend_wait(struct halite_restore *restore, int fd, int other_fd)
{
    enum {
        WAKE,
        CONTROL,
        COPY
    };
    struct pollfd fds[] = {
        [WAKE] = { restore->wake_fd, POLLIN, 0 },
        [CONTROL] = { restore->control_fd, POLLIN, 0 },
        [COPY] = { restore->copy ? restore->copy->fd : -1, POLLRDHUP, 0 },
        { fd, POLLIN, 0 },
        { other_fd, POLLIN, 0 },
    };

    poll(fds, ARRAY_COUNT(fds), TICK_MS);
    if (fds[WAKE].revents) {
        halite_event_clear(restore->wake_fd);
    }
    struct halite_source *offer = fds[CONTROL].revents ? answer_control_socket(restore) : NULL;

    if (halite_image_lock_check(restore->image_lock, &restore->options.daemon) ||
        restore->claim_deadline_us) {
        restore->hurried = true;
    }
    if (restore->shared_status.draft.guarded && !restore->image_lock->guarded) {
        restore->options.warn("the image's guard has died: that process of halited keeps other "
                              "programs from overwriting the image; start halited again, and do "
                              "not write to the image until the restore has finished");
    }
    restore->shared_status.draft.guarded = restore->image_lock->guarded;
    if (!offer && !fds[COPY].revents) {
        return false;
    }
    halite_source_free(restore->copy);
    restore->copy = offer;
    return true;
}

void halite_backend_warn(struct halite_restore *restore, const char *context,
                         struct halite_error cause)
{
    halite_error_prefix(&cause, "%s", context);
    restore->options.warn(cause.message);
}

void halite_backend_publish(struct halite_restore *restore)
{
    if (halite_shared_status_publish(&restore->shared_status)) {
        restore->options.changed(restore->options.opaque);
    }
    if (restore->shared_status.draft.waiting.code != HALITE_OK && restore->options.waiting) {
        restore->options.waiting();
    }
}

void halite_backend_report(struct halite_restore *restore,
                           const struct halite_engine_status *status, struct halite_trace *touches)
{
    const char *trace_path = restore->options.trace_path;
    bool was_recording = restore->shared_status.draft.recording;
    /* Then nobody would answer faults while the file is written. */
    bool may_hand_over = restore->options.engine.hand_over && status->state != HALITE_ENGINE_DONE;
    struct halite_error err;

    halite_learning_add(&restore->learning, touches, was_recording);
    if (restore->options.limits_recording && halite_learning_has_enough(&restore->learning)) {
        halite_window_close(&restore->window);
    }
    restore->trace_is_due |= was_recording && !status->recording && trace_path;
    if (restore->trace_is_due && !may_hand_over) {
        restore->trace_is_due = false;
        if (!halite_learning_write(&restore->learning, trace_path, &err)) {
            halite_backend_warn(restore, "no trace file was written", err);
        }
    }
    halite_shared_status_update(&restore->shared_status, status);
    halite_backend_publish(restore);
}
