/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* When runs are due, and the stored records. */
#include <criterion/criterion.h>

#include "halite/catalogue/last-push.h"
#include "halite/ops/schedule/last-run.h"
#include "halite/text/times.h"

#define ROOT GOLDEN_DIR "/v1-schedule"
#define UUID "0b6f3c1e-5d2a-4c89-9f47-1a2b3c4d5e6f"
/* Central Europe, where 02:30 is skipped on 2026-03-29 and comes twice on 2026-10-25. */
#define ZONE "CET-1CEST,M3.5.0,M10.5.0/3"
#define HOUR 3600

static int64_t at(const char *text)
{
    g_autoptr(GDateTime) time = g_date_time_new_from_iso8601(text, NULL);

    return g_date_time_to_unix(time);
}

static int64_t next(const struct calendar *calendar, int64_t after_s)
{
    g_autoptr(GTimeZone) zone = g_time_zone_new_identifier(ZONE);

    return calendar_next_s(calendar, after_s, zone);
}

Test(calendar, a_nightly_run_comes_once_a_day_through_both_changes_of_the_clocks)
{
    struct calendar nightly = { at("2025-12-31T12:00:00+01"), DAY_SECONDS, true, 2 * HOUR + 1800 };
    int64_t time_s = nightly.set_s;

    for (int day = 0; day < 365; day++) {
        int64_t last_s = time_s;

        time_s = next(&nightly, last_s + 60);
        cr_assert(!day || llabs(time_s - last_s - DAY_SECONDS) <= HOUR, "day %d", day);
    }
    cr_assert_eq(time_s, at("2026-12-31T02:30:00+01"));
    cr_assert_eq(next(&nightly, at("2026-07-01T02:29:59+02")), at("2026-07-01T02:30:00+02"));
    cr_assert_eq(next(&nightly, at("2026-07-01T02:30:00+02")), at("2026-07-02T02:30:00+02"));
}

Test(calendar, other_periods_count_from_the_time_of_day_or_else_from_the_setting)
{
    int64_t set_s = at("2026-01-05T23:10:00+01");
    struct calendar weekly = { set_s, 7 * DAY_SECONDS, true, HOUR };
    struct calendar tonight = { set_s, 7 * DAY_SECONDS, true, 23 * HOUR + 1800 };
    struct calendar quarterly = { set_s, 6 * HOUR, true, 23 * HOUR + 1800 };
    struct calendar hourly = { set_s, .every_s = HOUR };

    cr_assert_eq(next(&weekly, set_s), at("2026-01-06T01:00:00+01"));
    cr_assert_eq(next(&weekly, at("2026-01-07T00:00:00Z")), at("2026-01-13T01:00:00+01"));
    cr_assert_eq(next(&tonight, set_s), at("2026-01-05T23:30:00+01"));
    cr_assert_eq(next(&quarterly, set_s - 7 * HOUR), at("2026-01-05T17:30:00+01"));
    cr_assert_eq(next(&hourly, set_s), set_s + HOUR);
    cr_assert_eq(next(&hourly, set_s + 10 * HOUR + 5), set_s + 11 * HOUR);
}

/* Of a schedule that runs at each multiple of 10000 s. */
static int64_t due(enum run_outcome outcome, uint64_t started_s, uint64_t ended_s, int64_t boot_s,
                   int64_t now_s)
{
    g_autoptr(GTimeZone) zone = g_time_zone_new_utc();
    struct last_run run = { outcome, started_s * G_USEC_PER_SEC,
                            .ended_us = ended_s * G_USEC_PER_SEC };

    return last_run_due_at(&run, &(struct calendar){ 10000, .every_s = 10000 },
                           (struct moment){ now_s, boot_s, zone });
}

Test(last_run, what_the_host_has_missed_is_made_up_for_soon_after_its_boot)
{
    cr_assert_eq(due(RUN_SUCCEEDED, 20000, 20100, 0, 25000), 30000);
    cr_assert_eq(due(RUN_SUCCEEDED, 20000, 20100, 25000, 25010), 30000);
    cr_assert_eq(due(RUN_SUCCEEDED, 20000, 20100, 55000, 55010), 55300);
    cr_assert_eq(due(RUN_NONE, 0, 0, 55000, 55010), 55300);
    cr_assert_eq(due(RUN_INTERRUPTED, 20000, 0, 25000, 25010), 25300);
    /* Someone has stopped it. */
    cr_assert_eq(due(RUN_INTERRUPTED, 20000, 20100, 0, 25000), 30000);
}

Test(last_run, runs_neither_overlap_nor_queue_up_nor_wait_for_a_wrong_clock)
{
    cr_assert_eq(due(RUN_RUNNING, 20000, 0, 0, 45000), 50000);
    cr_assert_eq(due(RUN_SUCCEEDED, 20000, 45000, 0, 45000), 50000);
    cr_assert_eq(due(RUN_POSTPONED, 20000, 20001, 0, 20002), 20301);
    cr_assert_eq(due(RUN_SUCCEEDED, 900000, 900100, 0, 25000), 25000);
}

Test(schedule, version_1_is_read_whole)
{
    struct halite_error err;
    AUTO(schedule) *schedule = schedule_read(ROOT, UUID, &err);
    AUTO(last_push) *push =
        last_push_read(&(struct halite_catalogue){ .directory = ROOT "/" UUID });
    g_autoptr(json_object) described = json_object_new_object();

    cr_assert(schedule, "%s", err.message);
    schedule_describe(schedule, described);
    json_object_object_foreach(described, key, value)
    {
        cr_assert(json_object_equal(value, json_object_object_get(schedule->record, key)), "%s",
                  key);
    }
    cr_assert_str_eq(schedule->variables[0], "HOME=/root");
    struct last_run run = last_run_read(ROOT, UUID, schedule);

    cr_assert(run.outcome == RUN_FAILED && run.succeeded_us == 1772418660000000);
    cr_assert(push && push->pushed_us == run.pushed_us && g_str_equal(push->url, schedule->url));
}
