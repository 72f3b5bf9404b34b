/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Does numbered tasks on several threads. For tasks that mostly wait, whatever the processors. */
#ifndef HALITE_JOB_PARALLEL_FOR_H
#define HALITE_JOB_PARALLEL_FOR_H

#include "halite/base/util.h"

typedef bool halite_task_fn(void *opaque, uint64_t index, struct halite_error *err);

/* Tasks start in order, and none after one has failed. The error is that of the first to fail. */
bool halite_parallel_for(unsigned width, uint64_t count, halite_task_fn *task, void *opaque,
                         struct halite_error *err);

#endif
