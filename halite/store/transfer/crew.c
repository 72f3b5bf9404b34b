/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/store/transfer/crew.h"

#include "halite/base/team.h"

struct crew {
    uint64_t count;
    halite_task_fn *task;
    void *opaque;
    _Atomic uint64_t next; /* Hands out work; publishes nothing. */
};

static bool work(void *opaque, const atomic_bool *stop, struct halite_error *err)
{
    struct crew *crew = opaque;

    for (uint64_t index; !*stop && (index = crew->next++) < crew->count;) {
        if (!crew->task(crew->opaque, index, err)) {
            return false;
        }
    }
    return true;
}

bool halite_crew_run(unsigned width, uint64_t count, halite_task_fn *task, void *opaque,
                     struct halite_error *err)
{
    struct crew crew = { count, task, opaque, 0 };

    return !count || halite_team_run_sized("halite-transfer", MIN(width, count), work, &crew, err);
}
