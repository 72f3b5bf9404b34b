/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The one process that reads guests' frames, without privilege. Each stand-in in it has a channel
 * to the service, on which every order is answered, and a new reason to wake is told unasked.
 */
#ifndef HALITE_SERVICE_STAND_INS_H
#define HALITE_SERVICE_STAND_INS_H

#include "halite/net/stand-in.h"

/* It comes with the fds of the sides that it names, in that order, and replaces all earlier ones.
 */
struct stand_in_order {
    struct stand_in_config config;
    bool has_side[2];
    bool is_last;
};

/* Not to be trusted. */
struct stand_in_message {
    uint32_t is_answer;
    struct stand_in_report report;
};

/* Returns a new stand-in's channel, or -1. Starts the process if need be. For any thread. */
int stand_ins_connect(struct halite_error *err);

/* For when it does not answer. It has ended on return. */
void stand_ins_kill(void);

/* That process. */
bool stand_ins_run(const char *path, struct halite_error *err);

#endif
