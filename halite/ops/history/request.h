/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* OLD: goes when each operation has a request of its own. */
#ifndef HALITE_OPS_HISTORY_REQUEST_H
#define HALITE_OPS_HISTORY_REQUEST_H

#include "halite/base/glib.h"

enum keep_rule {
    KEEP_LAST,
    KEEP_HOURLY,
    KEEP_DAILY,
    KEEP_WEEKLY,
    KEEP_MONTHLY,
    KEEP_YEARLY,
    KEEP_RULES
};

struct domain_request {
    /* NULL unless given. */
    const char *uri, *emulator, *codec, *restore, *overlay_dir, *disk_dir, *name, *description;
    const char *key_file;
    bool force, json, paused, running, trust_disks, no_verify, keep_clock, pid;
    bool wait, dry_run, no_digest, trust_definition, move;
    bool ephemeral, is_private, finish, watch;
    uint32_t trace_ms, count;
    uint32_t keep[KEEP_RULES]; /* 0 unless given. */
    /* These end with NULL. */
    const char **skip_disks;
    char **operands;
};

static inline bool has_keep_rule(const struct domain_request *request)
{
    for (size_t i = 0; i < KEEP_RULES; i++) {
        if (request->keep[i]) {
            return true;
        }
    }
    return false;
}

#endif
