/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Takes a checkpoint: a lazy save of a domain that keeps running, with its disks frozen in the same
 * pause, written as a libvirt save file.
 */
#ifndef HALITE_DOMAIN_CAPTURE_H
#define HALITE_DOMAIN_CAPTURE_H

#include "halite/cli/domain/disks.h"

struct capture_request {
    virDomain *domain;       /* Active, with Halite, on this host. */
    const char *path;        /* Absolute. A file that is there is replaced. */
    const char *overlay_dir; /* Or NULL. */
    uint32_t trace_ms;
    bool no_digest;
    GHashTable *known_digests; /* By the path of a frozen layer; or NULL. */
};

struct capture {
    GPtrArray *disks;     /* Of struct disk. */
    json_object *figures; /* The "save" part of query-halite. */
    bool was_running;
    int64_t pause_us;
};

/* After a failure or an interrupt, the domain runs on with the disks that it had. */
struct capture *capture_take(const struct capture_request *request, struct halite_error *err);
void capture_free(struct capture *capture);
DEFINE_AUTO(capture)

#endif
