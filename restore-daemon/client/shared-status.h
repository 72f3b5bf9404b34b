/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What a restore tells others of itself. One thread writes it, and any may read it. */
#ifndef HALITE_SHARED_STATUS_H
#define HALITE_SHARED_STATUS_H

#include <pthread.h>

#include "halite/host/control.h"
#include "restore-daemon/engine/engine.h"

/* A message is absent while its code is HALITE_OK. */
struct halite_restore_status {
    bool is_packed; /* The image is closed, and what the guest lacks is in this process. */
    bool is_done;   /* RAM is unregistered and the image closed. */
    bool in_daemon, recording, leased, guarded;
    bool is_warming;     /* A clone had better not start yet. */
    uint32_t worker_pid; /* 0 if there never was one. */
    uint64_t block_count, block_bytes, packed_bytes;
    uint64_t stored_pages;            /* Of all blocks, with copies. */
    struct halite_engine_stats stats; /* Of all its engines together. */

    struct halite_error daemon_error; /* Why the daemon does not serve it. */
    struct halite_error unshared;     /* Why a clone that was to share its memory does not. */
    struct halite_error held;         /* Why the guest may not start until it is done. */
    struct halite_error loss;         /* Why blocks are lost, while they are. */
    struct halite_error waiting;      /* Why the guest waits, while it does. */
};

struct halite_shared_status {
    /* The writer's. */
    struct halite_restore_status draft;
    struct halite_engine_stats earlier; /* Of the engine that was taken over. */
    uint64_t started_us;

    _Atomic uint64_t start_us; /* How long until the guest could run. It publishes nothing. */

    pthread_mutex_t lock;
    struct halite_restore_status published;
};

/* Takes an engine's report into the draft. */
void halite_shared_status_update(struct halite_shared_status *shared,
                                 const struct halite_engine_status *status);

/* Returns whether it has become packed or done, or blocks have begun or ceased to be lost. */
bool halite_shared_status_publish(struct halite_shared_status *shared);

/* The draft, for the control socket. */
void halite_shared_status_report(const struct halite_shared_status *shared,
                                 const struct halite_image_info *info,
                                 struct halite_control_report *report);

/* For any thread. */
void halite_shared_status_get(struct halite_shared_status *shared,
                              struct halite_restore_status *status);

#endif
