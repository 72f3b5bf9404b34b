/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The one policy for reads that fail: when to try again, and when to say that the data is lost. */
#ifndef HALITE_RETRY_H
#define HALITE_RETRY_H

#include "halite/base/error.h"
#include <stdbool.h>
#include <stdint.h>

/* All zeros means that nothing is failing. Times are by halite_now_us(). */
struct halite_retry {
    uint64_t since_us; /* The first failure. */
    uint64_t due_us;   /* The next attempt. */
};

/* Notes a failure. Returns whether it has now been failing for `limit_ms`. */
bool halite_retry_fail(struct halite_retry *retry, uint32_t limit_ms);

/* How long until the next attempt; 0 if it is due. */
uint64_t halite_retry_wait_us(const struct halite_retry *retry);

/* For a failure that may be another part's fault. */
#define HALITE_NO_LIMIT UINT32_MAX

/* Why part of an image cannot be had just now. It is tried again for as long as that lasts. */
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
