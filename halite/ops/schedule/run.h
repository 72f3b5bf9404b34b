/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* One run of a schedule: checkpoint, push, verify, prune. */
#ifndef HALITE_OPS_SCHEDULE_RUN_H
#define HALITE_OPS_SCHEDULE_RUN_H

#include "halite/ops/schedule/schedule.h"

/*
 * `fallback` names the domain and its libvirt, and has the settings for one without a schedule.
 * Once the run has begun, it sets *result, as halite-schedule(1) describes, even if it fails.
 */
bool schedule_run(const struct schedule *fallback, json_object **result, struct halite_error *err);

#endif
