/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The members that the JSON results of several operations have in common. */
#ifndef HALITE_OPS_HISTORY_REPORT_H
#define HALITE_OPS_HISTORY_REPORT_H

#include "halite/ops/history/history.h"

/* The start of a command's JSON: an object with "domain" and "uuid". */
json_object *report_start(const struct history *h);

/* Adds "name", "description", "created", "parent" and "state". */
void report_checkpoint(json_object *object, const struct halite_catalogue *catalogue,
                       const struct halite_checkpoint *checkpoint);

#endif
