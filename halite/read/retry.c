/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/read/retry.h"

#include "halite/base/util.h"

#define FIRST_WAIT_US 1000
#define LONGEST_WAIT_US 500000

bool halite_retry_fail(struct halite_retry *retry, uint32_t limit_ms)
{
    uint64_t now_us = halite_now_us();

    if (!retry->since_us) {
        retry->since_us = now_us;
    }
    uint64_t failing_us = now_us - retry->since_us;

    retry->due_us = now_us + MIN(FIRST_WAIT_US + failing_us / 2, LONGEST_WAIT_US);
    return failing_us >= limit_ms * UINT64_C(1000);
}

uint64_t halite_retry_wait_us(const struct halite_retry *retry)
{
    uint64_t now_us = retry->due_us ? halite_now_us() : 0;

    return retry->due_us - MIN(now_us, retry->due_us);
}

bool halite_failure_note(struct halite_failure **slot, const struct halite_error *cause,
                         uint32_t limit_ms, struct halite_error *err)
{
    if (!*slot && !(*slot = halite_alloc(1, sizeof(**slot), err))) {
        return false;
    }
    struct halite_failure *failure = *slot;

    failure->cause = *cause;
    failure->limit_ms = limit_ms;
    failure->latest_us = halite_now_us();
    failure->is_lost |= halite_retry_fail(&failure->retry, limit_ms);
    return true;
}
