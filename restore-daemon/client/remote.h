/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* An engine that runs in a worker of halited, as QEMU sees it. For one thread at a time. */
#ifndef HALITE_REMOTE_H
#define HALITE_REMOTE_H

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
uint32_t halite_remote_pace_flags(const struct halite_engine_options *options, bool io_uring);

/* Fill in the client, which is borrowed, and the timeout. Leave the rest zero. */
struct halite_remote {
    const struct halite_client *client;
    struct halite_silence silence;

    bool told_hurry, told_stop_recording;
    struct halite_message message;
    struct halite_disk_shares *shares; /* If the worker has left them. The owner frees them. */
};

bool halite_remote_start(struct halite_remote *remote, const struct halite_reader *reader,
                         uint64_t base, struct halite_uffd_ram ram,
                         const struct halite_engine_options *options, bool io_uring,
                         struct halite_error *err);

/* Each command goes once, however often it is given. */
bool halite_remote_command(struct halite_remote *remote, bool hurry, bool stop_recording,
                           struct halite_error *err);

enum halite_remote_news {
    HALITE_REMOTE_QUIET,
    HALITE_REMOTE_REPORT, /* RUNNING, DONE or LEFT. The touches last until the next call. */
    HALITE_REMOTE_GONE,   /* It has failed, died, or (ETIMEDOUT) been silent for too long. */
};

/* Never waits. Call it every few milliseconds, until it is quiet. */
enum halite_remote_news halite_remote_poll(struct halite_remote *remote,
                                           struct halite_engine_status *status,
                                           struct halite_trace *touches, struct halite_error *err);

#endif
