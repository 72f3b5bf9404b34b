/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/base/threads.h"

#include "halite/base/util.h"

struct group {
    halite_work_fn *work;
    void *opaque;
    atomic_bool stop; /* Whoever sets it first owns *err until joined. */
    struct halite_error *err;
};

unsigned halite_threads_default_count(void)
{
    unsigned cpus = halite_cpu_count();

    return MIN(cpus, HALITE_MAX_THREADS);
}

static void *run_one(void *opaque)
{
    struct group *group = opaque;
    struct halite_error err;

    if (!group->work(group->opaque, &group->stop, &err) && !atomic_exchange(&group->stop, true)) {
        *group->err = err;
    }
    return NULL;
}

bool halite_threads_run(const char *name, halite_work_fn *work, void *opaque,
                        struct halite_error *err)
{
    return halite_threads_run_count(name, halite_threads_default_count(), work, opaque, err);
}

bool halite_threads_run_count(const char *name, unsigned size, halite_work_fn *work, void *opaque,
                              struct halite_error *err)
{
    struct group group = { .work = work, .opaque = opaque, .err = err };
    pthread_t threads[HALITE_MAX_THREADS];
    unsigned started = 0, wanted = MIN(size, HALITE_MAX_THREADS) - 1;

    /* Fewer threads are only slower. */
    while (started < wanted &&
           halite_thread_start(&threads[started], name, run_one, &group, IGNORE_ERROR)) {
        started++;
    }
    run_one(&group);
    while (started) {
        pthread_join(threads[--started], NULL);
    }
    return !group.stop;
}

struct loop {
    uint64_t count;
    halite_task_fn *task;
    void *opaque;
    _Atomic uint64_t next; /* Hands out work; publishes nothing. */
};

static bool run_tasks(void *opaque, const atomic_bool *stop, struct halite_error *err)
{
    struct loop *loop = opaque;

    for (uint64_t index; !*stop && (index = loop->next++) < loop->count;) {
        if (!loop->task(loop->opaque, index, err)) {
            return false;
        }
    }
    return true;
}

bool halite_threads_for_each(const char *name, unsigned size, uint64_t count, halite_task_fn *task,
                             void *opaque, struct halite_error *err)
{
    struct loop loop = { count, task, opaque, 0 };

    return !count || halite_threads_run_count(name, MIN(size, count), run_tasks, &loop, err);
}
