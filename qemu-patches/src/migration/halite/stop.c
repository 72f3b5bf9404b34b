/*
 * Requests to stop a guest that a save has stopped already
 *
 * QEMU drops them, which does little harm in the last moments of a migration.
 * But a save can hold the guest for minutes, and then resumes it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "system/runstate.h"
#include "hooks.h"
#include "stop.h"

static RunState *resume_state;

void qemu_halite_stop_record_in(RunState *state)
{
    resume_state = state;
}

void qemu_halite_vm_stop(RunState state)
{
    /* As ever, only the first of several reasons to stop counts */
    if (!resume_state || !runstate_is_live(*resume_state) ||
        !runstate_check(RUN_STATE_FINISH_MIGRATE)) {
        return;
    }
    switch (state) {
    case RUN_STATE_PAUSED:
    case RUN_STATE_DEBUG:   /* There is no way there from finish-migrate */
        *resume_state = RUN_STATE_PAUSED;
        break;
    /* The guest can ask for these just before the save stops it */
    case RUN_STATE_GUEST_PANICKED:
    case RUN_STATE_INTERNAL_ERROR:
    case RUN_STATE_IO_ERROR:
    case RUN_STATE_SHUTDOWN:
    case RUN_STATE_WATCHDOG:
        *resume_state = state;
        break;
    default:
        break;
    }
}
