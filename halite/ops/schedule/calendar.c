/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/schedule/calendar.h"

#include "halite/text/times.h"

/* The time of day, so many days after the schedule was set. GLib moves one that is skipped on. */
static int64_t on_day(const struct calendar *calendar, int64_t days, GTimeZone *zone)
{
    int offset_s = g_time_zone_get_offset(
        zone, g_time_zone_find_interval(zone, G_TIME_TYPE_UNIVERSAL, calendar->set_s));
    g_autoptr(GDateTime) date =
        g_date_time_new_from_unix_utc(calendar->set_s + offset_s + days * DAY_SECONDS);
    int time_s = (int)calendar->time_s;
    g_autoptr(GDateTime) time =
        date ? g_date_time_new(zone, g_date_time_get_year(date), g_date_time_get_month(date),
                               g_date_time_get_day_of_month(date), time_s / 3600, time_s / 60 % 60,
                               time_s % 60)
             : NULL;

    return time ? g_date_time_to_unix(time) : INT64_MAX / 2;
}

int64_t calendar_next_s(const struct calendar *calendar, int64_t after_s, GTimeZone *zone)
{
    int64_t every_s = calendar->every_s;
    int64_t origin_s = calendar->has_time ? on_day(calendar, 0, zone) : calendar->set_s;

    if (!calendar->has_time || every_s % DAY_SECONDS) {
        return after_s + every_s - ((after_s - origin_s) % every_s + every_s) % every_s;
    }
    int64_t step = every_s / DAY_SECONDS;
    int64_t days = (origin_s <= calendar->set_s) + ((after_s - origin_s) / every_s - 2) * step;

    while (on_day(calendar, days, zone) <= after_s) {
        days += step;
    }
    return on_day(calendar, days, zone);
}
