/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* How a schedule's latest run went, and so when the next is due. */
#ifndef HALITE_OPS_SCHEDULE_LAST_RUN_H
#define HALITE_OPS_SCHEDULE_LAST_RUN_H

#include "halite/ops/schedule/schedule.h"

enum run_outcome {
    RUN_NONE, /* There has been none since the schedule was set. */
    RUN_RUNNING,
    RUN_SUCCEEDED,
    RUN_POSTPONED, /* The guest is saved, so its checkpoint is still owed. */
    RUN_FAILED,
    RUN_INTERRUPTED, /* Or killed. */
};
extern const char *const run_outcome_names[];

struct last_run {
    enum run_outcome outcome;
    uint64_t started_us, ended_us;
    char message[sizeof(((struct halite_error *)0)->message)]; /* Why it has not succeeded. */

    /* These are of any run, and 0 if there has been none. */
    uint64_t succeeded_us;
    uint64_t pushed_us; /* When the remote last had all that it should. */
};

/* A record that cannot be read, or that is of an earlier schedule, counts as none. */
struct last_run last_run_read(const char *root, const char *uuid, const struct schedule *schedule);
bool last_run_write(const char *root, const char *uuid, const struct schedule *schedule,
                    const struct last_run *run, struct halite_error *err);
void last_run_remove(const char *root, const char *uuid);

/* Waits for a run that is under way. Returns an fd, which keeps others off; or -1. */
int last_run_lock(const char *root, const char *uuid, struct halite_error *err);

struct moment {
    int64_t now_s, boot_s;
    GTimeZone *zone;
};

/* It is in the past if a run has been missed. */
int64_t last_run_due_at(const struct last_run *run, const struct calendar *calendar,
                        struct moment moment);
/* The same as of now. */
int64_t last_run_due_s(const struct last_run *run, const struct calendar *calendar);

#endif
