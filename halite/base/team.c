/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/base/team.h"

#include "halite/base/util.h"

struct team {
    halite_work_fn *work;
    void *opaque;
    atomic_bool stop; /* Whoever sets it first owns *err until joined. */
    struct halite_error *err;
};

unsigned halite_team_size(void)
{
    unsigned cpus = halite_cpu_count();

    return MIN(cpus, HALITE_MAX_THREADS);
}

static void *run_member(void *opaque)
{
    struct team *team = opaque;
    struct halite_error err;

    if (!team->work(team->opaque, &team->stop, &err) && !atomic_exchange(&team->stop, true)) {
        *team->err = err;
    }
    return NULL;
}

bool halite_team_run(const char *name, halite_work_fn *work, void *opaque, struct halite_error *err)
{
    return halite_team_run_sized(name, halite_team_size(), work, opaque, err);
}

bool halite_team_run_sized(const char *name, unsigned size, halite_work_fn *work, void *opaque,
                           struct halite_error *err)
{
    struct team team = { .work = work, .opaque = opaque, .err = err };
    pthread_t threads[HALITE_MAX_THREADS];
    unsigned started = 0, wanted = MIN(size, HALITE_MAX_THREADS) - 1;
    struct halite_error ignored;

    /* A smaller team is only slower. */
    while (started < wanted &&
           halite_thread_start(&threads[started], name, run_member, &team, &ignored)) {
        started++;
    }
    run_member(&team);
    while (started) {
        pthread_join(threads[--started], NULL);
    }
    return !team.stop;
}
