/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Takes a checkpoint: a lazy save of a domain that keeps running, with its disks frozen in the same
 * pause, written as a libvirt save file.
 */
#ifndef HALITE_OPS_CHECKPOINT_CAPTURE_H
#define HALITE_OPS_CHECKPOINT_CAPTURE_H

#include "halite/virt/disks.h"

struct capture_request {
    virDomain *domain;       /* Active, with Halite, on this host. */
    const char *path;        /* Absolute. A file that is there is replaced. */
    const char *overlay_dir; /* Or NULL. */
    uint32_t trace_ms;
    bool no_digest;

    /* For the catalogue, whose files have no overlay for virsh restore. All NULL otherwise. */
    const struct overlay_journal *journal;
    const char *const *skipped_disks;
    const char *device_overlay_dir;
    const char *hashes_path, *parent_path; /* As increment_offer() takes them. */
};

struct capture {
    GPtrArray *disks;     /* Of struct halite_disk. */
    json_object *figures; /* The "save" part of query-halite. */
    bool was_running;
    int64_t pause_us;
};

/* After a failure or an interrupt, the domain runs on with the disks that it had. */
struct capture *capture_take(const struct capture_request *request, struct halite_error *err);
void capture_free(struct capture *capture);
DEFINE_AUTO(capture)

#endif
