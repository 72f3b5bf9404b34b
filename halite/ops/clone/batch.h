/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Makes several clones at once. Each succeeds, or fails and leaves nothing, by itself. */
#ifndef HALITE_OPS_CLONE_BATCH_H
#define HALITE_OPS_CLONE_BATCH_H

#include "halite/ops/clone/finish.h"
#include "halite/ops/clone/identity.h"

struct clone {
    char *name;
    struct identity *identity; /* NULL where the clone was there before. */
    virDomain *domain;         /* NULL if it has failed. */
    struct halite_error error; /* Why. */
    struct finish finish;
    bool is_shared;
    uint64_t start_us, finish_us; /* What each step took. */

    /* Its own, so that no clone waits behind another's calls. */
    virConnect *connection;
    struct domain_lock *lock;
};

/* These return an array of struct clone, in the order of the names. The first releases `t`. */
GPtrArray *batch_make(struct clone_template *t, const GPtrArray *names,
                      const struct clone_options *options, struct halite_error *err);
/* Resumes clones that were left paused, and finishes them. One that fails stays. */
GPtrArray *batch_finish(const GPtrArray *names, const struct clone_options *options);

#endif
