/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* When cold memory may be read: it yields to this guest's faults, and to other guests'. */
#ifndef HALITE_PACE_H
#define HALITE_PACE_H

#include "restore-daemon/engine/options.h"

struct halite_pace {
    const struct halite_engine_options *options;
    uint64_t started_us, last_read_us;
    uint64_t own_urgent_us, others_urgent_us;
    uint64_t gap_us, gap_set_us; /* Between reads, since a fault met the disk's limit. */
    uint32_t quick_reads;        /* For faults, since then. */
    bool gaps_failed;
    bool was_quick; /* The latest fault's read. */
};

void halite_pace_init(struct halite_pace *pace, const struct halite_engine_options *options);

/* Tells other engines whether this one waits for faulted or traced blocks, and hears from them. */
void halite_pace_share(struct halite_pace *pace, bool urgent);

/* A fault has had its read. */
void halite_pace_note_demand(struct halite_pace *pace, uint64_t latency_us);

/* If it returns true, the caller reads. `faulting` is whether a fault waits for a read. */
bool halite_pace_take_turn(struct halite_pace *pace, bool faulting);

#endif
