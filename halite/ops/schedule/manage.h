/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Sets, shows and removes schedules. Results are as halite-schedule(1) describes. */
#ifndef HALITE_OPS_SCHEDULE_MANAGE_H
#define HALITE_OPS_SCHEDULE_MANAGE_H

#include "halite/ops/schedule/schedule.h"
#include "halite/virt/connection.h"

/*
 * `wanted` has the domain, the URI and the paths as the user gave them. The remote is tried first,
 * with only those settings that a run will have.
 */
json_object *schedule_set(const struct schedule *wanted, bool replaces, struct halite_error *err);

/* With a NULL `domain`, all of them. These two also take a domain that libvirt has forgotten. */
json_object *schedule_show(const char *uri, const char *domain, struct halite_error *err);
json_object *schedule_remove(const char *uri, const char *domain, struct halite_error *err);

/* For 'halite status': appends to the array as the first does. Returns whether there was any. */
bool schedule_report(virConnect *connection, const char *domain, json_object *array);
/* Fails for the first element of the result's "schedules" that needs attention. */
bool schedule_check(json_object *result, struct halite_error *err);

/* Gives this process the remote's settings as the schedule has them, and no others. */
void schedule_use_variables(const struct schedule *schedule);

#endif
