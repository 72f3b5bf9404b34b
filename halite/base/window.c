/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/base/window.h"

#include "halite/base/util.h"

#define START_TIMEOUT_US 5000000

void halite_window_init(struct halite_window *window, uint32_t length_ms)
{
    window->length_us = length_ms * UINT64_C(1000);
    window->started = false;
    window->end_us = length_ms ? halite_now_us() + START_TIMEOUT_US : 0;
}

void halite_window_guest_runs(struct halite_window *window)
{
    uint64_t now_us = halite_now_us(), end_us = window->end_us;

    /* The exchange fails if the window was closed meanwhile. */
    if (!atomic_exchange(&window->started, true) && now_us < end_us) {
        atomic_compare_exchange_strong(&window->end_us, &end_us, now_us + window->length_us);
    }
}

void halite_window_close(struct halite_window *window)
{
    window->end_us = 0;
}

bool halite_window_is_open(struct halite_window *window)
{
    return halite_now_us() < window->end_us;
}
