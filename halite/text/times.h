/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Lengths of time, and times of day, as people write and read them. */
#ifndef HALITE_TEXT_TIMES_H
#define HALITE_TEXT_TIMES_H

#include "halite/base/glib.h"

#define DAY_SECONDS (24 * 60 * 60)

/* Takes 90s, 10m, "10 min", 1.5h, 1h30m, "2 days", 1w or "day". A number alone is refused. */
bool parse_duration(const char *text, uint32_t *seconds);
/* Such as "1h30m". For g_free(). */
char *format_duration(uint32_t seconds);

/* Takes 2:30, 02:30:00, 2am or "2:30 PM", and gives the seconds since midnight. */
bool parse_time_of_day(const char *text, uint32_t *seconds);

/* As JSON results have it: ISO 8601, in UTC. For g_free(). */
char *format_utc_time(uint64_t time_us);
/* That as this host's date and time; NULL if it is not such a text. For g_free(). */
char *format_local_time(const char *utc_time);

#endif
