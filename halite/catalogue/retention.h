/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Which checkpoints a prune keeps. */
#ifndef HALITE_CATALOGUE_RETENTION_H
#define HALITE_CATALOGUE_RETENTION_H

#include "halite/catalogue/entries.h"

/* Last, hourly, daily, weekly, monthly and yearly, in that order. */
#define HALITE_RETENTION_RULES 6
extern const char *const halite_retention_names[HALITE_RETENTION_RULES];

/* Without one, a prune deletes no checkpoint. */
bool halite_retention_has_rule(const uint32_t counts[static HALITE_RETENTION_RULES]);

/*
 * Returns those of the checkpoints, given oldest first, that no rule keeps. A rule with the count N
 * keeps the newest checkpoint of each of the last N periods that have one.
 */
GPtrArray *halite_retention_expired(const GPtrArray *checkpoints,
                                    const uint32_t counts[static HALITE_RETENTION_RULES],
                                    GTimeZone *zone);

#endif
