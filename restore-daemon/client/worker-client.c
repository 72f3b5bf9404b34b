/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/client/worker-client.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>

#include "halite/base/util.h"
#include "halite/read/fd-server.h"

/* A longer gap between our own polls shows a host too busy for the worker to have run either. */
#define LONGEST_COUNTED_GAP_US 20000

bool halite_silence_check(struct halite_silence *silence, bool has_spoken, struct halite_error *err)
{
    uint64_t now_us = halite_now_us();

    silence->silent_us =
        has_spoken ? 0
                   : silence->silent_us + MIN(now_us - silence->polled_us, LONGEST_COUNTED_GAP_US);
    silence->polled_us = now_us;
    silence->has_spoken |= has_spoken;
    uint64_t limit_ms =
        (uint64_t)silence->timeout_ms * (silence->has_spoken ? 1 : HALITE_STARTING_TIMEOUTS);

    if (silence->silent_us > limit_ms * 1000) {
        halite_error_set(err, HALITE_IO, "it was silent for %" PRIu64 " ms", limit_ms);
        err->os_errno = ETIMEDOUT;
        return false;
    }
    return true;
}

uint32_t halite_worker_client_pace_flags(const struct halite_engine_options *options, bool io_uring)
{
    return (options->fill ? HALITE_START_FILL : 0) |
           (options->readahead ? HALITE_START_READAHEAD : 0) |
           (options->throttle ? HALITE_START_THROTTLE : 0) | (io_uring ? HALITE_START_IO_URING : 0);
}

bool halite_worker_client_start(struct halite_worker_client *worker,
                                const struct halite_reader *reader, uint64_t base,
                                struct halite_uffd_ram ram,
                                const struct halite_engine_options *options, bool io_uring,
                                struct halite_error *err)
{
    struct halite_message *message = &worker->message;
    struct halite_fds fds = { { ram.uffd }, 1 };

    if (halite_reader_info(reader)->ancestor_count && !worker->client->takes_ancestors) {
        return halite_fail(
            err, HALITE_UNSUPPORTED,
            "halited is too old for an incremental image; restart it after an upgrade");
    }
    halite_ancestors_to_fds(reader, &fds);
    message->type = HALITE_MESSAGE_START;
    message->flags = halite_worker_client_pace_flags(options, io_uring) |
                     (options->head_start ? HALITE_START_HEAD_START : 0) |
                     (options->hand_over ? HALITE_START_HAND_OVER : 0) |
                     (options->record ? HALITE_START_RECORD : 0);
    message->start.base = base;
    message->start.block_count = ram.machine->block_count;
    memcpy(message->start.image_id, halite_reader_info(reader)->id, HALITE_IMAGE_ID_BYTES);
    memcpy(message->start.addresses, ram.addresses, ram.machine->block_count * sizeof(uint64_t));
    worker->told_stop_recording = !options->record;
    worker->silence.polled_us = halite_now_us();
    return halite_message_send(worker->client->socket, message, &fds, 0, err);
}

static bool tell(struct halite_worker_client *worker, enum halite_message_type type, bool *told,
                 struct halite_error *err)
{
    if (*told) {
        return true;
    }
    *told = true;
    worker->message.type = type;
    worker->message.flags = 0;
    /* A worker that has just finished has closed its end; what it said last decides. */
    return halite_message_send(worker->client->socket, &worker->message, NULL, 0, err) ||
           err->os_errno == EPIPE || err->os_errno == ECONNRESET;
}

bool halite_worker_client_command(struct halite_worker_client *worker, bool hurry,
                                  bool stop_recording, struct halite_error *err)
{
    return (!hurry || tell(worker, HALITE_MESSAGE_HURRY, &worker->told_hurry, err)) &&
           (!stop_recording ||
            tell(worker, HALITE_MESSAGE_STOP_RECORDING, &worker->told_stop_recording, err));
}

static bool read_report(struct halite_message *message, struct halite_engine_status *status,
                        struct halite_trace *touches, struct halite_error *err)
{
    if (message->type != HALITE_MESSAGE_STATUS) {
        return halite_fail(err, HALITE_IO, "%s",
                           message->type == HALITE_MESSAGE_FAILURE ? message->failure.text
                                                                   : "it spoke out of turn");
    }
    *touches = (struct halite_trace){ message->status.touches, message->status.touch_count, 0 };
    *status = (struct halite_engine_status){
        .state = message->flags & HALITE_STATUS_DONE   ? HALITE_ENGINE_DONE
                 : message->flags & HALITE_STATUS_LEFT ? HALITE_ENGINE_LEFT
                                                       : HALITE_ENGINE_RUNNING,
        .recording = message->flags & HALITE_STATUS_RECORDING,
        .waiting = message->flags & HALITE_STATUS_WAITING,
        .stats = message->status.stats,
    };
    return true;
}

enum halite_worker_client_news halite_worker_client_poll(struct halite_worker_client *worker,
                                                         struct halite_engine_status *status,
                                                         struct halite_trace *touches,
                                                         struct halite_error *err)
{
    /* Noted before listening, so that whatever the worker said by then is heard first. */
    bool gone = poll(&(struct pollfd){ worker->client->pidfd, POLLIN, 0 }, 1, 0) > 0;
    HALITE_AUTO_FDS fds = { 0 };

    if (halite_message_receive(worker->client->socket, &worker->message, &fds, 0, err)) {
        if (fds.count && !worker->shares) {
            worker->shares = halite_disk_shares_map(fds.fds[0]);
        }
        halite_silence_check(&worker->silence, true, err);
        return read_report(&worker->message, status, touches, err) ? HALITE_WORKER_CLIENT_REPORT
                                                                   : HALITE_WORKER_CLIENT_GONE;
    }
    if (gone || err->os_errno != ETIMEDOUT) {
        halite_error_set(err, HALITE_IO, "it died or hung up");
        return HALITE_WORKER_CLIENT_GONE;
    }
    return halite_silence_check(&worker->silence, false, err) ? HALITE_WORKER_CLIENT_QUIET
                                                              : HALITE_WORKER_CLIENT_GONE;
}
