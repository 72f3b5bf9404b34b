/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Why part of the image cannot be had just now. It is tried again for as long as that lasts. */
#ifndef HALITE_FAILURE_H
#define HALITE_FAILURE_H

#include "halite/base/error.h"
#include "halite/read/retry.h"

/* For a failure that may be another part's fault. */
#define HALITE_NO_LIMIT UINT32_MAX

struct halite_failure {
    struct halite_retry retry;
    struct halite_error cause;
    uint64_t latest_us;
    uint32_t limit_ms; /* How long it takes to be sure of the latest cause. */
    bool is_lost;
};

/* Notes one more failure in *slot, which starts as NULL and is released with free(). */
bool halite_failure_note(struct halite_failure **slot, const struct halite_error *cause,
                         uint32_t limit_ms, struct halite_error *err);

#endif
