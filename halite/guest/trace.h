/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* An access trace: pages in the order in which the guest first touched them. */
#ifndef HALITE_TRACE_H
#define HALITE_TRACE_H

#include "halite/guest/machine.h"

#define HALITE_UNKNOWN_CPU UINT32_MAX

struct halite_touch {
    uint32_t page;
    uint32_t cpu; /* Or HALITE_UNKNOWN_CPU. */
};

/* All zeros is the empty trace. */
struct halite_trace {
    struct halite_touch *touches;
    size_t count;
    size_t capacity;
};

bool halite_trace_add(struct halite_trace *trace, struct halite_touch touch,
                      struct halite_error *err);
void halite_trace_clear(struct halite_trace *trace);

/* Leaves `to` with what `from` had, and `from` empty but with the room that `to` had. */
void halite_trace_take(struct halite_trace *to, struct halite_trace *from);

/* The thread id of each vCPU. */
struct halite_cpu_threads {
    const uint32_t *ids;
    size_t count;
};

/* Turns the thread ids that faults give, in the place of each touch's vCPU, into vCPUs. */
void halite_trace_name_cpus(struct halite_trace *trace, struct halite_cpu_threads threads);

/*
 * Appends `from`, matching RAM blocks by name between the two machines. Pages that `to_machine`
 * lacks are dropped.
 */
bool halite_trace_append(struct halite_trace *to, const struct halite_machine *to_machine,
                         const struct halite_trace *from, const struct halite_machine *from_machine,
                         struct halite_error *err);

#endif
