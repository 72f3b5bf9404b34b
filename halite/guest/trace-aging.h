/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Keeps a guest's order up to date: takes in what was seen since, and lets the oldest go.
 *
 * An order holds no dates. What was seen last stands furthest forward, so forgetting is cutting
 * off its end; and its length follows from the most that was seen at once, not from how often.
 */
#ifndef HALITE_TRACE_AGING_H
#define HALITE_TRACE_AGING_H

#include "halite/guest/trace.h"

enum halite_evidence {
    HALITE_SAW_ALL,    /* Every touch for a while. What is not among them was not needed. */
    HALITE_SAW_MISSES, /* Some of what the order lacked, and nothing of what it had. */
    HALITE_SAW_MOVE,   /* The same, but in whole regions, as when a working set moves. */
};

struct halite_news {
    const struct halite_trace *touches;
    enum halite_evidence evidence;
    uint32_t memory_block_pages;
};

/* All pages are the machine's. With no touches, or on failure, the order stays as it is. */
bool halite_trace_age(struct halite_trace *order, const struct halite_machine *machine,
                      struct halite_news news, struct halite_error *err);

#endif
