/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * How an operation tells its front end what it is doing. Nothing else but its result and its error
 * leaves it. A process runs one job, so it has one observer. All of this is for any thread.
 */
#ifndef HALITE_JOB_PROGRESS_H
#define HALITE_JOB_PROGRESS_H

#include "halite/base/glib.h"

struct progress_observer {
    void (*report)(const char *stage, uint64_t done_bytes, uint64_t total_bytes);
    void (*note)(const char *message);
};

/* Before there are threads. Without an observer, progress goes unheard. */
void progress_observe(const struct progress_observer *observer);

/* How far a stage, such as "Verifying", has come. A total of 0 is unknown. */
void progress_report(const char *stage, uint64_t done_bytes, uint64_t total_bytes);

/* The same, unless `stage` is NULL. Fails if the job has been interrupted. */
bool progress_step(const char *stage, uint64_t done_bytes, uint64_t total_bytes,
                   struct halite_error *err);

/* Something that the user should know, and that does not fail the operation. */
void progress_note(const char *format, ...) HALITE_PRINTF(1);

#endif
