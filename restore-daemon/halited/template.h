/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The process that fills one template for all its clones, and ends with the last of them. */
#ifndef HALITED_TEMPLATE_H
#define HALITED_TEMPLATE_H

#include "restore-daemon/common/protocol.h"
#include "restore-daemon/halited/sandbox.h"

struct template_request {
    const struct halite_message *join;
    const struct halite_fds *files; /* The image, then its ancestors. */
    int listener;                   /* With the first clone's connection waiting. */
    int shares_fd;
    struct identity identity;
};

/* Runs in a fresh child that is still privileged, and ends it. */
_Noreturn void template_run(const struct template_request *request);

#endif
