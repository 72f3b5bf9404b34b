/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A worker: one process that serves one connection, and so one guest. */
#ifndef HALITED_WORKER_H
#define HALITED_WORKER_H

#include "restore-daemon/engine/engine.h"
#include "restore-daemon/halited/sandbox.h"

/* The only memory that workers have in common. A disk's entry is chosen by its device number. */
struct worker_commons {
    struct halite_disk_share disks[251];
};

/* Runs in a fresh child, which it ends. */
_Noreturn void worker_run(int socket, struct identity identity, struct worker_commons *commons);

/* Tells a client why it is not served, if it will listen, and logs that. */
void worker_refuse(int socket, const struct halite_error *cause);

#endif
