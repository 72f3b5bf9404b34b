/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A stretch of time that starts when the guest next runs. For any thread. */
#ifndef HALITE_WINDOW_H
#define HALITE_WINDOW_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

struct halite_window {
    uint64_t length_us;
    atomic_bool started;     /* Publishes nothing. */
    _Atomic uint64_t end_us; /* Likewise. */
};

/* If the guest has not run within 5 s, the window closes unused. */
void halite_window_init(struct halite_window *window, uint32_t length_ms);
void halite_window_guest_runs(struct halite_window *window);
void halite_window_close(struct halite_window *window);
bool halite_window_is_open(struct halite_window *window);

#endif
