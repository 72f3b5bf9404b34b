/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Starts each schedule's runs on time. Under systemd a run is the unit that the hourly timer starts
 * too, so it has its own journal, and its failure is the unit's.
 */
#include <errno.h>
#include <sys/timerfd.h>

#include "halite/catalogue/catalogue.h"
#include "halite/job/progress.h"
#include "halite/ops/schedule/last-run.h"
#include "halite/service/work.h"

/* The template that halite-serve.service names, without "@.service". */
#define UNIT_VARIABLE "HALITE_SCHEDULE_UNIT"

enum {
    MAX_PAUSE_MS = 1000,
    /* A run that someone else starts, or a new time zone, can bring the next one forward. */
    MAX_WAIT_S = 5 * 60,
    RETRY_S = 60 /* After a run that could not even begin. */
};

static int set_timer(int64_t time_s, struct halite_error *err)
{
    AUTO_CLOSE int fd = timerfd_create(CLOCK_REALTIME, TFD_CLOEXEC);

    if (fd < 0 || timerfd_settime(fd, TFD_TIMER_ABSTIME | TFD_TIMER_CANCEL_ON_SET,
                                  &(struct itimerspec){ .it_value.tv_sec = time_s }, NULL) < 0) {
        halite_error_set_errno(err, errno, "cannot set a timer");
        return WORK_FAILED;
    }
    return take_fd(&fd);
}

static int attend(G_GNUC_UNUSED const char *path, const char *uuid, struct halite_error *err)
{
    g_autofree char *root = halite_catalogue_own_root();
    AUTO(schedule) *schedule = schedule_read(root, uuid, err);

    if (!schedule) {
        return err->os_errno == ENOENT ? WORK_DONE : WORK_FAILED;
    }
    struct last_run run = last_run_read(root, uuid, schedule);
    int64_t due_s = last_run_due_s(&run, &schedule->calendar);
    int64_t now_s = g_get_real_time() / G_USEC_PER_SEC;

    return due_s <= now_s ? work_spawn(&schedule_work, uuid, err)
                          : set_timer(MIN(due_s, now_s + MAX_WAIT_S), err);
}

static bool work(const char *path, struct halite_error *err)
{
    g_autofree char *root = halite_catalogue_own_root(), *uuid = g_path_get_basename(path);

    *strchr(uuid, '.') = '\0';
    AUTO(schedule) *schedule = schedule_read(root, uuid, err);
    const char *template = g_getenv(UNIT_VARIABLE);
    g_autofree char *unit = g_strdup_printf("%s@%s.service", template ?: "", uuid);
    const char *as_unit[] = { "systemctl", "systemctl", "start", unit, NULL };
    const char *directly[] = { "/proc/self/exe", "halite", "schedule", "--run", uuid, NULL };
    g_autoptr(GError) error = NULL;

    if (!schedule) {
        return false;
    }
    uint64_t before_us = last_run_read(root, uuid, schedule).started_us;

    g_spawn_sync(NULL, (char **)(template ? as_unit : directly), NULL,
                 G_SPAWN_SEARCH_PATH | G_SPAWN_FILE_AND_ARGV_ZERO, NULL, NULL, NULL, NULL, NULL,
                 &error);
    if (last_run_read(root, uuid, schedule).started_us != before_us) {
        return true;
    }
    AUTO(schedule) *now = schedule_read(root, uuid, err);

    if (now && now->set_us == schedule->set_us) {
        progress_note("the scheduled run of '%s' did not begin, and is tried again in a minute%s%s",
                      schedule->domain, error ? ": " : "", error ? error->message : "");
        sleep(RETRY_S);
    }
    return true;
}

const struct work_kind schedule_work = {
    "schedule", schedule_directory,     SCHEDULE_SUFFIX, MAX_PAUSE_MS, attend,
    work,       .follows_changes = true
};
