/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* An engine that runs in a worker of halited, as QEMU sees it. For one thread at a time. */
#ifndef HALITE_WORKER_CLIENT_H
#define HALITE_WORKER_CLIENT_H

#include "restore-daemon/client/client.h"
#include "restore-daemon/engine/engine.h"

/* Before its first report a process of halited must build its sandbox and open the image. */
#define HALITE_STARTING_TIMEOUTS 5u

/* How long such a process has said nothing. Set the first two fields when it starts. */
struct halite_silence {
    uint32_t timeout_ms;
    uint64_t polled_us, silent_us;
    bool has_spoken;
};

/* Call it every few milliseconds. Fails, with ETIMEDOUT, once that has been too long. */
bool halite_silence_check(struct halite_silence *silence, bool has_spoken,
                          struct halite_error *err);

/* The flags of START that say how fast to go. */
uint32_t halite_worker_client_pace_flags(const struct halite_engine_options *options,
                                         bool io_uring);

/* Fill in the client, which is borrowed, and the timeout. Leave the rest zero. */
struct halite_worker_client {
    const struct halite_client *client;
    struct halite_silence silence;

    bool told_hurry, told_stop_recording;
    struct halite_message message;
    struct halite_disk_shares *shares; /* If the worker has left them. The owner frees them. */
};

bool halite_worker_client_start(struct halite_worker_client *worker,
                                const struct halite_reader *reader, uint64_t base,
                                struct halite_uffd_ram ram,
                                const struct halite_engine_options *options, bool io_uring,
                                struct halite_error *err);

/* Each command goes once, however often it is given. */
bool halite_worker_client_command(struct halite_worker_client *worker, bool hurry,
                                  bool stop_recording, struct halite_error *err);

enum halite_worker_client_news {
    HALITE_WORKER_CLIENT_QUIET,
    HALITE_WORKER_CLIENT_REPORT, /* RUNNING, DONE or LEFT. The touches last until the next call. */
    HALITE_WORKER_CLIENT_GONE,   /* It has failed, died, or (ETIMEDOUT) been silent for too long. */
};

/* Never waits. Call it every few milliseconds, until it is quiet. */
enum halite_worker_client_news halite_worker_client_poll(struct halite_worker_client *worker,
                                                         struct halite_engine_status *status,
                                                         struct halite_trace *touches,
                                                         struct halite_error *err);

#endif
