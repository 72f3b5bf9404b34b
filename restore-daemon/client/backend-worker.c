/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Has a worker of halited fill RAM. The engine in this process goes on from there if the worker
 * fails in any way, or hands over once the traced blocks are in.
 */
#include <errno.h>
#include <poll.h>

#include "halite/base/util.h"
#include "halite/read/fd-server.h"
#include "restore-daemon/client/backend.h"
#include "restore-daemon/engine/stage.h"

struct worker {
    int socket; /* Borrowed. */
    struct halite_heartbeat heartbeat;
    bool told_hurry, told_stop_recording;
    struct halite_message message;
};

static bool suits(const struct halite_restore *restore)
{
    return restore->client;
}

static void stop(struct halite_restore *restore)
{
    free(TAKE(restore->backend_data));
    halite_client_free(TAKE(restore->client));
}

static void change_to_local(struct halite_restore *restore)
{
    stop(restore);
    restore->backend = &halite_backend_local;
}

static bool start_worker(struct halite_restore *restore, struct halite_error *err)
{
    struct worker *worker = restore->backend_data = halite_alloc(1, sizeof(*worker), err);
    const struct halite_engine_options *options = &restore->options.engine;
    size_t block_count = restore->ram.machine->block_count;
    struct halite_fds fds = { { restore->ram.uffd }, 1 };

    if (!worker) {
        return false;
    }
    struct halite_message *message = &worker->message;

    halite_ancestors_to_fds(restore->reader, &fds);
    message->type = HALITE_MESSAGE_START;
    message->flags = halite_client_pace_flags(options, restore->options.io_uring) |
                     (options->head_start ? HALITE_START_HEAD_START : 0) |
                     (options->hand_over ? HALITE_START_HAND_OVER : 0) |
                     (options->record ? HALITE_START_RECORD : 0);
    message->start.base = restore->source->base;
    message->start.block_count = block_count;
    memcpy(message->start.image_id, halite_reader_info(restore->reader)->id, HALITE_IMAGE_ID_BYTES);
    memcpy(message->start.addresses, restore->ram.addresses, block_count * sizeof(uint64_t));
    worker->socket = restore->client->socket;
    worker->told_stop_recording = !options->record;
    worker->heartbeat.timeout_ms = restore->options.daemon.timeout_ms;
    worker->heartbeat.polled_us = halite_now_us();
    return halite_message_send(worker->socket, message, &fds, 0, err);
}

static bool start(struct halite_restore *restore, struct halite_error *err)
{
    struct halite_restore_status *draft = &restore->shared_status.draft;

    /* A worker can only copy small pages. Its guard on the image stays. */
    draft->in_daemon = restore->client && !halite_ram_is_hugetlb(&restore->claimed) &&
                       start_worker(restore, &draft->daemon_error);
    if (!draft->in_daemon) {
        change_to_local(restore);
        return halite_local_start(restore, err);
    }
    draft->worker_pid = restore->client->pid;
    return true;
}

static enum halite_fill accept_hand_over(struct halite_restore *restore, struct halite_error *err)
{
    struct halite_engine_options *options = &restore->options.engine;

    change_to_local(restore);
    restore->shared_status.earlier = restore->shared_status.draft.stats;
    options->took_over = true;
    options->head_start = false;
    options->share = halite_disk_share_of(restore->disk_shares, restore->image_lock->fd);
    /* Faults that the worker took and never answered come again. */
    halite_uffd_for_all(&restore->ram, halite_uffd_wake);
    return halite_local_start(restore, err) ? HALITE_FILL_RUNNING : HALITE_FILL_FATAL;
}

static enum halite_fill take_over(struct halite_restore *restore, struct halite_error *cause)
{
    /* The worker may yet place pages, so none may be taken away. */
    halite_stage_free(TAKE(restore->options.engine.stage));
    restore->old_worker_pidfd = take_fd(&restore->client->pidfd);
    change_to_local(restore);
    return halite_local_take_over(restore, "worker", restore->ram.uffd, cause);
}

static bool tell_once(struct worker *worker, enum halite_message_type type, bool *told,
                      struct halite_error *err)
{
    if (*told) {
        return true;
    }
    *told = true;
    worker->message.type = type;
    worker->message.flags = 0;
    /* A worker that has just finished has closed its end; what it said last decides. */
    return halite_message_send(worker->socket, &worker->message, NULL, 0, err) ||
           err->os_errno == EPIPE || err->os_errno == ECONNRESET;
}

static bool send_commands(struct halite_restore *restore, struct worker *worker,
                          struct halite_error *err)
{
    return (!restore->hurried ||
            tell_once(worker, HALITE_MESSAGE_HURRY, &worker->told_hurry, err)) &&
           (halite_window_is_open(&restore->window) ||
            tell_once(worker, HALITE_MESSAGE_STOP_RECORDING, &worker->told_stop_recording, err));
}

static enum halite_engine_state report(struct halite_restore *restore,
                                       struct halite_message *message)
{
    struct halite_trace touches = { message->status.touches, message->status.touch_count, 0 };
    struct halite_engine_status status = {
        .state = message->flags & HALITE_STATUS_DONE   ? HALITE_ENGINE_DONE
                 : message->flags & HALITE_STATUS_LEFT ? HALITE_ENGINE_LEFT
                                                       : HALITE_ENGINE_RUNNING,
        .recording = message->flags & HALITE_STATUS_RECORDING,
        .waiting = message->flags & HALITE_STATUS_WAITING,
        .stats = message->status.stats,
    };

    halite_backend_report(restore, &status, &touches);
    return status.state;
}

static enum halite_fill poll_worker(struct halite_restore *restore, struct halite_error *err)
{
    struct worker *worker = restore->backend_data;

    /* So that the engine which follows knows from the start whether the host is idle. */
    if (restore->options.engine.unpack == HALITE_UNPACK_WHEN_IDLE) {
        halite_idle_time_cpus(&restore->options.engine.idle, 0);
    }
    if (halite_backend_wait(restore, worker->socket, restore->client->pidfd)) {
        return take_over(restore, err);
    }
    /* Noted before listening, so that whatever the worker said by then is heard first. */
    bool gone = poll(&(struct pollfd){ restore->client->pidfd, POLLIN, 0 }, 1, 0) > 0;

    for (;;) {
        HALITE_AUTO_FDS fds = { 0 };

        if (!halite_message_receive(worker->socket, &worker->message, &fds, 0, err)) {
            break;
        }
        if (fds.count && !restore->disk_shares) {
            restore->disk_shares = halite_disk_shares_map(fds.fds[0]);
        }
        halite_heartbeat_check(&worker->heartbeat, true, err);
        if (!halite_client_expect(&worker->message, HALITE_MESSAGE_STATUS, err)) {
            return take_over(restore, err);
        }
        enum halite_engine_state state = report(restore, &worker->message);

        if (state != HALITE_ENGINE_RUNNING) {
            return state == HALITE_ENGINE_DONE ? HALITE_FILL_DONE : accept_hand_over(restore, err);
        }
    }
    if (gone || err->os_errno != ETIMEDOUT) {
        halite_error_set(err, HALITE_IO, "it died or closed the connection");
    } else if (halite_heartbeat_check(&worker->heartbeat, false, err) &&
               send_commands(restore, worker, err)) {
        return HALITE_FILL_RUNNING;
    }
    return take_over(restore, err);
}

const struct halite_backend halite_backend_worker = {
    .suits = suits,
    .start = start,
    .poll = poll_worker,
    .stop = stop,
};
