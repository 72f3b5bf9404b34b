/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A run records its start too, so one that was killed shows as a start whose lock is free. */
#include "halite/ops/schedule/last-run.h"

#include <errno.h>
#include <fcntl.h>

#include "halite/job/interrupt.h"
#include "halite/job/progress.h"
#include "halite/text/json-file.h"

#define RUN_SUFFIX ".run"
#define LOCK_SUFFIX ".lock"

enum {
    RUN_VERSION = 1,
    LOCK_RETRY_MS = 200,
    POSTPONED_S = 5 * 60,
    BOOT_DELAY_S = 5 * 60 /* For the guests and their agents to start, and the network. */
};

const char *const run_outcome_names[] = {
    "none", "running", "succeeded", "postponed", "failed", "interrupted",
};

static bool is_locked(const char *root, const char *uuid)
{
    g_autofree char *path = schedule_path(root, uuid, LOCK_SUFFIX);
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    struct flock lock = { .l_type = F_RDLCK };

    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

int last_run_lock(const char *root, const char *uuid, struct halite_error *err)
{
    g_autofree char *path = schedule_path(root, uuid, LOCK_SUFFIX);
    AUTO_CLOSE int fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);

    for (bool has_told = false;
         fd < 0 || fcntl(fd, F_OFD_SETLK, &(struct flock){ .l_type = F_WRLCK }) < 0;
         has_told = true) {
        if (errno != EAGAIN) {
            return halite_fail_errno_fd(err, errno, "cannot lock %s", path);
        }
        if (!has_told) {
            progress_note("waiting for the run that is under way");
        }
        if (!interrupt_wait(-1, LOCK_RETRY_MS, err)) {
            return -1;
        }
    }
    return take_fd(&fd);
}

struct last_run last_run_read(const char *root, const char *uuid, const struct schedule *schedule)
{
    g_autofree char *path = schedule_path(root, uuid, RUN_SUFFIX);
    bool was_locked = is_locked(root, uuid);
    g_autoptr(json_object) record = json_file_read(path, RUN_VERSION, IGNORE_ERROR);

    if (json_count(record, "set_us") != schedule->set_us) {
        return (struct last_run){ .outcome = RUN_NONE };
    }
    struct last_run run = { .started_us = json_count(record, "started_us"),
                            .ended_us = json_count(record, "ended_us"),
                            .succeeded_us = json_count(record, "succeeded_us"),
                            .pushed_us = json_count(record, "pushed_us") };

    g_strlcpy(run.message, json_text(record, "message"), sizeof(run.message));
    for (size_t i = 0; i < ARRAY_COUNT(run_outcome_names); i++) {
        run.outcome = json_is(record, "outcome", run_outcome_names[i]) ? i : run.outcome;
    }
    /* It may have ended, or begun, on either side of the reading. */
    if (run.outcome == RUN_RUNNING && !was_locked && !is_locked(root, uuid)) {
        run.outcome = RUN_INTERRUPTED;
        g_strlcpy(run.message, "it was killed, or the host went down", sizeof(run.message));
    }
    return run;
}

bool last_run_write(const char *root, const char *uuid, const struct schedule *schedule,
                    const struct last_run *run, struct halite_error *err)
{
    g_autofree char *path = schedule_path(root, uuid, RUN_SUFFIX);
    g_autoptr(json_object) record = json_pair("version", json_object_new_int(RUN_VERSION));

    json_add_number(record, "set_us", schedule->set_us);
    json_add_text(record, "outcome", run_outcome_names[run->outcome]);
    json_add_text(record, "message", run->message);
    json_add_number(record, "started_us", run->started_us);
    json_add_number(record, "ended_us", run->ended_us);
    json_add_number(record, "succeeded_us", run->succeeded_us);
    json_add_number(record, "pushed_us", run->pushed_us);
    return json_file_write(path, record, err);
}

/* The lock stays while a run has it, since the next schedule's runs have to wait for that. */
void last_run_remove(const char *root, const char *uuid)
{
    g_autofree char *path = schedule_path(root, uuid, RUN_SUFFIX);
    g_autofree char *lock = schedule_path(root, uuid, LOCK_SUFFIX);

    unlink(path);
    if (!is_locked(root, uuid)) {
        unlink(lock);
    }
}

int64_t last_run_due_at(const struct last_run *run, const struct calendar *calendar,
                        struct moment moment)
{
    int64_t last_s = run->outcome ? (int64_t)(MAX(run->started_us, run->ended_us) / G_USEC_PER_SEC)
                                  : calendar->set_s;
    /* The times that pass during a run are skipped. */
    int64_t due_s =
        calendar_next_s(calendar, run->outcome == RUN_RUNNING ? moment.now_s : last_s, moment.zone);

    if (run->outcome == RUN_RUNNING) {
        return due_s;
    }
    if (last_s > moment.now_s + 1) {
        /* The clock has been set back, and to wait for it could take years. */
        due_s = moment.now_s;
    } else if (run->outcome == RUN_INTERRUPTED && last_s < moment.boot_s) {
        due_s = last_s;
    } else if (run->outcome == RUN_POSTPONED) {
        due_s = MIN(due_s, last_s + POSTPONED_S);
    }
    return due_s < moment.boot_s ? moment.boot_s + BOOT_DELAY_S : due_s;
}

int64_t last_run_due_s(const struct last_run *run, const struct calendar *calendar)
{
    g_autoptr(GTimeZone) zone = g_time_zone_new_local();
    int64_t now_s = g_get_real_time() / G_USEC_PER_SEC;
    struct timespec uptime = { 0 };

    clock_gettime(CLOCK_BOOTTIME, &uptime);
    return last_run_due_at(run, calendar, (struct moment){ now_s, now_s - uptime.tv_sec, zone });
}
