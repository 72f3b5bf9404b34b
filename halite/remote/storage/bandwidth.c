/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/storage/bandwidth.h"

#include "halite/job/interrupt.h"

enum {
    /* How much of a lull may be made up for. */
    BURST_US = 100 * 1000,
    /* So little is counted, but does not wait: a lock has to be renewed in time. */
    SMALL_BYTES = 512
};

uint64_t halite_bandwidth_limit;

static GMutex mutex;
static int64_t paid_until_us; /* When all bytes so far will have had their time. */

void halite_bandwidth_spend(uint64_t bytes)
{
    if (!halite_bandwidth_limit) {
        return;
    }
    g_mutex_lock(&mutex);
    int64_t now_us = g_get_monotonic_time();

    paid_until_us = MAX(paid_until_us, now_us - BURST_US) +
                    (int64_t)(bytes * G_USEC_PER_SEC / halite_bandwidth_limit);
    int64_t wait_ms = (paid_until_us - now_us) / 1000;

    g_mutex_unlock(&mutex);
    if (wait_ms > 0 && bytes > SMALL_BYTES) {
        interrupt_wait(-1, (int)MIN(wait_ms, INT_MAX), IGNORE_ERROR);
    }
}
