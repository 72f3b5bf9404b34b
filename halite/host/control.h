/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A way to reach a lazy restore that does not go through QEMU's monitor, which is dead while QEMU's
 * main thread waits for a page. It is an abstract Unix socket named after the process, for root and
 * the process's own user. A client sends one byte and gets a report, in the host's byte order.
 */
#ifndef HALITE_CONTROL_H
#define HALITE_CONTROL_H

#include <stdint.h>
#include <sys/types.h>

#include "halite/base/error.h"

/* Enough to tell images apart. */
#define HALITE_CONTROL_ID_BYTES 8

enum halite_control_request {
    HALITE_CONTROL_ASK = 'a',
    HALITE_CONTROL_OFFER = 'o',   /* For root: after the report it serves a copy (source-peer.h). */
    HALITE_CONTROL_FETCHER = 'f', /* The same for a fetcher: refused unless one is wanted. */
};

struct halite_control_report {
    uint8_t image_id[HALITE_CONTROL_ID_BYTES];
    uint64_t image_bytes;

    /* As in query-halite. */
    uint64_t in_daemon, worker_pid, leased, guarded, recording;
    uint64_t start_us, elapsed_ms;
    uint64_t total_bytes, read_bytes, reads;
    uint64_t blocks, installed_blocks, demand_blocks, lost_blocks, installed_pages;
    uint64_t faults, zero_faults, fault_mean_us, fault_max_us;
    char cause[512];   /* Why blocks are lost, or "". */
    char waiting[504]; /* Why the guest waits, or "". */
    uint64_t packed_bytes;
};

/* Returns a non-blocking socket, or -1. */
int halite_control_listen(struct halite_error *err);

/* Answers one client. Returns its connection if it serves a copy, and otherwise -1. */
int halite_control_answer(int listener, const struct halite_control_report *report,
                          bool wants_fetcher, bool *is_fetcher);

/* Returns the connection, or -1; with ECONNREFUSED if that process has no restore under way. */
int halite_control_call(pid_t pid, enum halite_control_request request,
                        struct halite_control_report *report, struct halite_error *err);

#endif
