/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/engine/failure.h"

#include "halite/base/util.h"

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
