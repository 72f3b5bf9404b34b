/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Lets guests wake as the host has memory for them, in the order in which they asked. A lazy
 * restore takes its memory late, so a guest counts against what is free until it leaves the queue.
 */
#ifndef HALITE_SERVICE_MEMORY_QUEUE_H
#define HALITE_SERVICE_MEMORY_QUEUE_H

#include "halite/base/glib.h"

/* It starts as zeros, and belongs to these functions, which are for any thread. */
struct memory_ticket {
    uint64_t bytes;
    bool is_admitted;
};

/* Joins the queue if need be, and never waits. The error says what is lacking. */
bool memory_queue_admit(struct memory_ticket *ticket, uint64_t bytes, uint64_t available,
                        struct halite_error *err);
void memory_queue_leave(struct memory_ticket *ticket);

#endif
