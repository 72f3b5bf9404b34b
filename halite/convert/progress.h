/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* How long jobs tell a front end where they are. */
#ifndef HALITE_PROGRESS_H
#define HALITE_PROGRESS_H

#include <stdint.h>

/* Called often, one call at a time. A total of 0 is unknown. */
typedef void halite_progress_fn(const char *stage, uint64_t done_bytes, uint64_t total_bytes);

static inline void halite_progress_report(halite_progress_fn *progress, const char *stage,
                                          uint64_t done_bytes, uint64_t total_bytes)
{
    if (progress) {
        progress(stage, done_bytes, total_bytes);
    }
}

#endif
