/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/text/times.h"

#include <string.h>

#define BLANKS " \t\r\n"

static const struct {
    const char *names; /* The first letter is the one that is printed. */
    uint32_t seconds;
} units[] = {
    { "w|weeks?", 7 * DAY_SECONDS }, { "d|days?", DAY_SECONDS }, { "h|hrs?|hours?", 3600 },
    { "m|mins?|minutes?", 60 },      { "s|secs?|seconds?", 1 },
};

static uint32_t seconds_of_unit(const char *word)
{
    for (size_t i = 0; i < ARRAY_COUNT(units); i++) {
        g_autofree char *pattern = g_strdup_printf("^(%s)$", units[i].names);

        if (g_regex_match_simple(pattern, word, G_REGEX_CASELESS, 0)) {
            return units[i].seconds;
        }
    }
    return 0;
}

bool parse_duration(const char *text, uint32_t *seconds)
{
    g_autoptr(GRegex) term = g_regex_new("\\G\\s*(\\d+(?:\\.\\d+)?|^)\\s*([a-z]+)",
                                         G_REGEX_CASELESS | G_REGEX_RAW, 0, NULL);
    g_autoptr(GMatchInfo) match = NULL;
    double sum = 0;
    int end = 0;

    for (g_regex_match(term, text, 0, &match); g_match_info_matches(match);
         g_match_info_next(match, NULL)) {
        g_autofree char *number = g_match_info_fetch(match, 1),
                        *unit = g_match_info_fetch(match, 2);

        /* To systemd, 1M is a month. */
        if (!seconds_of_unit(unit) || g_str_equal(unit, "M")) {
            return false;
        }
        sum += (*number ? g_ascii_strtod(number, NULL) : 1) * seconds_of_unit(unit);
        g_match_info_fetch_pos(match, 0, NULL, &end);
    }
    if (!end || text[end + strspn(text + end, BLANKS)] || sum >= UINT32_MAX) {
        return false;
    }
    *seconds = (uint32_t)(sum + 0.5);
    return true;
}

char *format_duration(uint32_t seconds)
{
    GString *text = g_string_new(seconds ? "" : "0s");

    for (size_t i = 0; i < ARRAY_COUNT(units); i++) {
        ldiv_t parts = ldiv(seconds, units[i].seconds);

        if (parts.quot) {
            g_string_append_printf(text, "%ld%c", parts.quot, *units[i].names);
        }
        seconds = parts.rem;
    }
    return g_string_free(text, false);
}

static uint32_t number_at(const GMatchInfo *match, int group)
{
    g_autofree char *digits = g_match_info_fetch(match, group);

    return (uint32_t)g_ascii_strtoull(digits ?: "", NULL, 10);
}

bool parse_time_of_day(const char *text, uint32_t *seconds)
{
    g_autoptr(GRegex) form =
        g_regex_new("^\\s*(\\d\\d?)(?::([0-5]\\d)(?::([0-5]\\d))?)?\\s*(?:([ap])\\.?m\\.?)?\\s*$",
                    G_REGEX_CASELESS | G_REGEX_RAW, 0, NULL);
    g_autoptr(GMatchInfo) match = NULL;

    if (!g_regex_match(form, text, 0, &match)) {
        return false;
    }
    g_autofree char *half = g_match_info_fetch(match, 4);
    uint32_t hour = number_at(match, 1);

    if (half && *half ? hour < 1 || hour > 12 : hour > 23 || !strchr(text, ':')) {
        return false;
    }
    if (half && *half) {
        hour = hour % 12 + (g_ascii_tolower(*half) == 'p' ? 12 : 0);
    }
    *seconds = hour * 3600 + number_at(match, 2) * 60 + number_at(match, 3);
    return true;
}

char *format_utc_time(uint64_t time_us)
{
    g_autoptr(GDateTime) time = g_date_time_new_from_unix_utc((gint64)(time_us / G_USEC_PER_SEC));

    return time ? g_date_time_format_iso8601(time) : NULL;
}

char *format_local_time(const char *utc_time)
{
    g_autoptr(GDateTime) utc = g_date_time_new_from_iso8601(utc_time, NULL);
    g_autoptr(GDateTime) local = utc ? g_date_time_to_local(utc) : NULL;

    return local ? g_date_time_format(local, "%F %T") : NULL;
}
