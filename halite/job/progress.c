/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/job/progress.h"

#include "halite/job/interrupt.h"

static const struct progress_observer *current;

void progress_observe(const struct progress_observer *observer)
{
    current = observer;
}

void progress_report(const char *stage, uint64_t done_bytes, uint64_t total_bytes)
{
    if (current && current->report) {
        current->report(stage, done_bytes, total_bytes);
    }
}

bool progress_step(const char *stage, uint64_t done_bytes, uint64_t total_bytes,
                   struct halite_error *err)
{
    if (stage) {
        progress_report(stage, done_bytes, total_bytes);
    }
    return interrupt_check(err);
}

void progress_note(const char *format, ...)
{
    va_list args;

    va_start(args, format);
    g_autofree char *message = g_strdup_vprintf(format, args);
    va_end(args);
    if (current) {
        current->note(message);
    }
}
