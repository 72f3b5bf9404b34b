/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include <criterion/criterion.h>

#include "halite/text/times.h"

Test(times, durations_as_people_write_them)
{
    static const struct {
        const char *text;
        uint32_t seconds;
    } good[] = { { "90s", 90 },        { " 10 Min\r\n", 600 }, { "1.5h", 5400 }, { "1h 30m", 5400 },
                 { "2 days", 172800 }, { "day", 86400 },       { "1W", 604800 } };
    static const char *const bad[] = { "",     "10",      "1M",   "1h30",     "-1h", "1,5h",
                                       "1h m", "1 month", "1e3s", "9999999w", "\xff" };
    uint32_t seconds;

    for (size_t i = 0; i < ARRAY_COUNT(good); i++) {
        cr_assert(parse_duration(good[i].text, &seconds), "%s", good[i].text);
        cr_assert_eq(seconds, good[i].seconds, "%s", good[i].text);
    }
    for (size_t i = 0; i < ARRAY_COUNT(bad); i++) {
        cr_assert_not(parse_duration(bad[i], &seconds), "%s", bad[i]);
    }
    g_autofree char *text = format_duration(8 * DAY_SECONDS + 90);

    cr_assert_str_eq(text, "1w1d1m30s");
}

Test(times, times_of_day_as_people_write_them)
{
    static const struct {
        const char *text;
        uint32_t seconds;
    } good[] = { { "2:30", 9000 },   { "02:30:05\r", 9005 }, { "12am", 0 },
                 { "12 PM", 43200 }, { "2:30 p.m.", 52200 }, { "23:59", 86340 } };
    static const char *const bad[] = { "", "2", "24:00", "2:60", "2.30", "13pm", "0230", "2:3" };
    uint32_t seconds;

    for (size_t i = 0; i < ARRAY_COUNT(good); i++) {
        cr_assert(parse_time_of_day(good[i].text, &seconds), "%s", good[i].text);
        cr_assert_eq(seconds, good[i].seconds, "%s", good[i].text);
    }
    for (size_t i = 0; i < ARRAY_COUNT(bad); i++) {
        cr_assert_not(parse_time_of_day(bad[i], &seconds), "%s", bad[i]);
    }
}
