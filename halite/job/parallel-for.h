/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Does numbered tasks on several threads. For tasks that mostly wait, whatever the processors. */
#ifndef HALITE_JOB_PARALLEL_FOR_H
#define HALITE_JOB_PARALLEL_FOR_H

#include "halite/base/threads.h"
#include "halite/base/util.h"

/* Tasks start in order, and none after one has failed. The error is that of the first to fail. */
static inline bool halite_parallel_for(unsigned width, uint64_t count, halite_task_fn *task,
                                       void *opaque, struct halite_error *err)
{
    return halite_threads_for_each("halite-transfer", width, count, task, opaque, err);
}

#endif
