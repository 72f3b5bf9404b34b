/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A domain's schedule as it is stored: when to take a checkpoint, where to push it, and what to
 * keep. It is no part of the domain's XML, so no clone and no other host inherits it.
 * docs/internals/schedules.md has the format.
 */
#ifndef HALITE_OPS_SCHEDULE_SCHEDULE_H
#define HALITE_OPS_SCHEDULE_SCHEDULE_H

#include "halite/catalogue/retention.h"
#include "halite/ops/schedule/calendar.h"
#include "halite/text/json.h"

#define SCHEDULE_DIRECTORY "schedules"
#define SCHEDULE_SUFFIX ".json"
/* The checkpoints that a schedule takes, and the only ones that it pushes or deletes. */
#define SCHEDULE_PREFIX "auto-"

/* It borrows its texts: from the command line, or from `record`. */
struct schedule {
    const char *domain, *uri; /* Its name when this was set; its libvirt. */
    uint64_t set_us;
    struct calendar calendar;
    bool disks_only, no_quiesce;
    const char *const *skip_disks; /* Or NULL. */
    uint32_t trace_ms;
    uint32_t keep[HALITE_RETENTION_RULES];

    /* The rest is for a remote. */
    const char *url, *key_file;   /* Or NULL. */
    const char *const *variables; /* NAME=VALUE, for the environment; or NULL. No AWS keys. */
    bool had_checkpoints;         /* When this was set. */
    uint64_t bwlimit_bytes;
    uint32_t verify_percent;
    uint32_t remote_keep[HALITE_RETENTION_RULES];

    json_object *record; /* NULL unless it has been read. */
};

/* The caller frees these. */
char *schedule_directory(const char *root);
char *schedule_path(const char *root, const char *uuid, const char *suffix);

/* Fails with os_errno ENOENT if the domain has none. */
struct schedule *schedule_read(const char *root, const char *uuid, struct halite_error *err);
void schedule_free(struct schedule *schedule);
DEFINE_AUTO(schedule)

bool schedule_write(const char *root, const char *uuid, const struct schedule *schedule,
                    struct halite_error *err);
/* Adds the settings that halite-schedule(1) lists under JSON. */
void schedule_describe(const struct schedule *schedule, json_object *object);

/* The UUIDs that have one, sorted. */
GPtrArray *schedule_list(const char *root, struct halite_error *err);

#endif
