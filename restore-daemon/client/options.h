/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* How a restore goes about its work, and whom it tells. */
#ifndef HALITE_RESTORE_OPTIONS_H
#define HALITE_RESTORE_OPTIONS_H

#include "restore-daemon/client/client.h"
#include "restore-daemon/engine/options.h"

/* Pointers are borrowed until the restore is freed. */
struct halite_restore_options {
    struct halite_daemon daemon;
    struct halite_engine_options engine; /* Recording, staging and `idle` are decided here. */
    bool io_uring;
    bool huge_fill; /* Fill untraced memory by whole huge pages, if the host can. */
    bool shares;    /* Map a template of the image, if halited gives one. */
    /* Fail, or hold the guest back, if a writer could destroy the image while it is needed. */
    bool require_safety;
    uint32_t record_ms;     /* Applies if the image has no trace, or there is a trace file. */
    bool limits_recording;  /* It may end sooner, as learning.h says. */
    const char *trace_path; /* Optional. */

    /* These are called from the restore's thread, and must not wait for a thread that can fault. */
    void (*changed)(void *opaque); /* It is packed or done, or loss has begun or ceased. */
    void (*warn)(const char *message);
    void (*waiting)(void); /* Optional. Called many times a second while the guest waits. */
    /* The guest waits for a page that it can never have. Must end the process. */
    void (*fatal)(const char *message);
    void *opaque;
};

#endif
