/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Accepts connections and gives each a worker. It reads nothing that a client sends. */
#ifndef HALITED_SUPERVISOR_H
#define HALITED_SUPERVISOR_H

#include "restore-daemon/halited/sandbox.h"

struct supervisor_options {
    gid_t group;
    struct identity worker_identity;
    unsigned max_workers;
};

/* Returns on SIGTERM or SIGINT. Workers do not depend on it, and finish by themselves. */
bool supervisor_run(int listener, const struct supervisor_options *options,
                    struct halite_error *err);

#endif
