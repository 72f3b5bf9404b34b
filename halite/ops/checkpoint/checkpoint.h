/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Takes a checkpoint of a domain that is running, paused or shut off. It is stored in the domain's
 * catalogue, or else exported as a checkpoint file: a self-contained libvirt save file, whose
 * cookie has what the catalogue would record.
 */
#ifndef HALITE_OPS_CHECKPOINT_CHECKPOINT_H
#define HALITE_OPS_CHECKPOINT_CHECKPOINT_H

#include "halite/ops/history/history.h"

/* Any pointer but `domain` may be NULL. */
struct checkpoint_request {
    const char *uri, *domain;
    const char *file;               /* To export it to. Then the domain must be active. */
    const char *name, *description; /* In the catalogue. */
    const char *const *skip_disks;  /* Targets, ending with NULL. Only in the catalogue. */
    const char *overlay_dir;
    uint32_t trace_ms;
    bool force;   /* Replaces the file, or ignores that the domain has been saved. */
    bool replace; /* The checkpoint that has the name. */
    bool no_digest;
    bool disks_only; /* Leaves out the memory of an active domain. Only in the catalogue. */
    bool no_quiesce; /* Then does without the guest agent. */
};

/*
 * Returns what 'halite checkpoint --json' prints, and sets *active to the domain unless that is
 * shut off. After a failure or an interrupt, the domain runs on with the disks that it had.
 */
json_object *checkpoint_take(const struct checkpoint_request *request, virDomain **active,
                             struct halite_error *err);

/*
 * Takes one that is only for clones, and sets h->checkpoint. It is deleted from the start, so it is
 * nothing's parent, has no digests, and its memory need not outlast a crash of the host. Whether or
 * not this works, the caller ends with deferred_hand_over() or deferred_collect().
 */
bool checkpoint_take_for_clones(struct history *h, uint64_t *pause_us, struct halite_error *err);

#endif
