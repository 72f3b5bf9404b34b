/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/job/parallel-for.h"

#include "halite/base/threads.h"

struct loop {
    uint64_t count;
    halite_task_fn *task;
    void *opaque;
    _Atomic uint64_t next; /* Hands out work; publishes nothing. */
};

static bool work(void *opaque, const atomic_bool *stop, struct halite_error *err)
{
    struct loop *loop = opaque;

    for (uint64_t index; !*stop && (index = loop->next++) < loop->count;) {
        if (!loop->task(loop->opaque, index, err)) {
            return false;
        }
    }
    return true;
}

bool halite_parallel_for(unsigned width, uint64_t count, halite_task_fn *task, void *opaque,
                         struct halite_error *err)
{
    struct loop loop = { count, task, opaque, 0 };

    return !count ||
           halite_threads_run_count("halite-transfer", MIN(width, count), work, &loop, err);
}
