/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Freezes the disks of an active domain and has QEMU save its memory, both in one pause. */
#ifndef HALITE_OPS_CHECKPOINT_CAPTURE_H
#define HALITE_OPS_CHECKPOINT_CAPTURE_H

#include "halite/ops/checkpoint/incremental.h"
#include "halite/virt/disks.h"

struct capture {
    virDomain *domain;
    xmlDoc *live;
    GPtrArray *disks; /* Their live overlays have been made. */
    uint32_t trace_ms;
    struct incremental *incremental; /* NULL for a self-contained image. */

    /* Results. */
    bool was_running;
    bool may_be_frozen; /* Its file systems, after a failure. */
    int64_t pause_us;
    json_object *figures; /* The "save" part of query-halite, for the caller to release. */
};

/* Has QEMU bring in what a lazy restore has left out, which it would otherwise do in the pause. */
bool capture_finish_restore(virDomain *domain, struct halite_error *err);

/* QEMU would refuse too, but only once the disks were frozen. */
bool capture_check(virDomain *domain, xmlDoc *live, struct halite_error *err);

/*
 * Appends the image to `fd`, whose `path` is for messages. The guest is resumed whatever happens,
 * but after a failure it may be on the overlays.
 */
bool capture_run(struct capture *capture, int fd, const char *path, struct halite_error *err);

/* Only freezes the disks, with no pause. After a failure the guest may be on the overlays. */
bool capture_disks(struct capture *capture, bool quiesces, struct halite_error *err);

#endif
