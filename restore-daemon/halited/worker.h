/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A worker: one process that serves one connection, and so one guest. */
#ifndef HALITED_WORKER_H
#define HALITED_WORKER_H

#include "restore-daemon/engine/engine.h"
#include "restore-daemon/halited/sandbox.h"

/* Runs in a fresh child, which it ends. `shares_fd` is from halite_disk_shares_create(). */
_Noreturn void worker_run(int socket, struct identity identity, int shares_fd);

/* Tells a client why it is not served, if it will listen, and logs that. */
void worker_refuse(int socket, const struct halite_error *cause);

#endif
