/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The times at which a schedule runs. All are in seconds. */
#ifndef HALITE_OPS_SCHEDULE_CALENDAR_H
#define HALITE_OPS_SCHEDULE_CALENDAR_H

#include "halite/base/glib.h"

struct calendar {
    int64_t set_s;    /* When the schedule was set. Without a time of day, it counts from then. */
    uint32_t every_s; /* Not 0. */
    bool has_time;
    uint32_t time_s; /* Since local midnight. */
};

/* The first time after `after_s`. Whole days keep their local time when the clocks change. */
int64_t calendar_next_s(const struct calendar *calendar, int64_t after_s, GTimeZone *zone);

#endif
