/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Runs one function on every processor, until all return or one fails. */
#ifndef HALITE_BASE_THREADS_H
#define HALITE_BASE_THREADS_H

#include <stdatomic.h>
#include <stdint.h>

#include "halite/base/error.h"

/* Past this, memory bandwidth and storage are the limit, and buffers only add up. */
#define HALITE_MAX_THREADS 32u

unsigned halite_threads_default_count(void);

typedef bool halite_work_fn(void *opaque, const atomic_bool *stop, struct halite_error *err);

/*
 * The caller is one of the threads. *stop is set once any has failed, and the others should
 * then return true soon. The error is that of the first to fail.
 */
bool halite_threads_run(const char *name, halite_work_fn *work, void *opaque,
                        struct halite_error *err);
/* The same with that many threads, at least one, for work that mostly waits. */
bool halite_threads_run_count(const char *name, unsigned size, halite_work_fn *work, void *opaque,
                              struct halite_error *err);

/* Hands out the numbers below `count`, in order, until one fails. */
typedef bool halite_task_fn(void *opaque, uint64_t index, struct halite_error *err);
bool halite_threads_for_each(const char *name, unsigned size, uint64_t count, halite_task_fn *task,
                             void *opaque, struct halite_error *err);

#endif
