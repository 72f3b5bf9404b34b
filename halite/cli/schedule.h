/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What 'halite status' prints of schedules too. */
#ifndef HALITE_CLI_SCHEDULE_H
#define HALITE_CLI_SCHEDULE_H

#include "halite/text/json.h"

/* An element of "schedules": a line with the domain's name, and how its runs have gone. */
void print_schedule_state(json_object *entry);

#endif
