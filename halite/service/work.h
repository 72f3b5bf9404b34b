/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A kind of work that the service does. Each item is a file named by a UUID. */
#ifndef HALITE_SERVICE_WORK_H
#define HALITE_SERVICE_WORK_H

#include "halite/base/glib.h"

enum {
    WORK_DONE = -1,
    WORK_LATER = -2,  /* Try again soon. */
    WORK_FAILED = -3, /* The same, with an error for the log. */
};

struct work_kind {
    const char *name;
    char *(*directory)(const char *root);
    const char *suffix;
    unsigned max_pause_ms; /* Between attempts that follow each other quickly. */

    /*
     * Does what is due for an item, quickly, and from what is on disk alone. Returns one of the
     * above, or an fd, which the service closes once it can be read, and then calls this again.
     */
    int (*attend)(const char *path, const char *uuid, struct halite_error *err);
    /* Optional: what a process of work_spawn() does. */
    bool (*work)(const char *path, struct halite_error *err);

    /* An item that has been replaced is attended at once, at the next call. */
    bool follows_changes;
};

extern const struct work_kind clone_work, deleted_work, disk_work, fetch_work, park_work,
    schedule_work;

/* Returns an fd that can be read once the process has ended, or WORK_LATER if it has already. */
int work_await_process(pid_t pid);
/* Starts a worker, which outlives the service. Returns as `attend` does. */
int work_spawn(const struct work_kind *kind, const char *uuid, struct halite_error *err);
/* The same, with `input_fd` as its standard input, unless that is -1. Returns its id, or 0. */
pid_t work_start(const char *kind, const char *uuid, int input_fd, struct halite_error *err);
/* For a worker, before it reads from the network. Its open files stay open. */
bool work_drop_privileges(struct halite_error *err);

#endif
