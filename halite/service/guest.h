/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A guest that the service parks and wakes. Each has a thread, to which all of this belongs. */
#ifndef HALITE_SERVICE_GUEST_H
#define HALITE_SERVICE_GUEST_H

#include "halite/service/memory-queue.h"
#include "halite/service/ports.h"
#include "halite/virt/activity.h"
#include "halite/virt/park-policy.h"

struct guest {
    char *uuid, *uri;
    json_object *record;
    GPtrArray *ports; /* Those of the record's "nics"; or else they only watch the running guest. */
    virDomain *domain; /* NULL while nothing is asked of libvirt. */
    bool is_gone;
    struct park_policy policy;

    /* While it runs. */
    char *watched_taps;
    struct activity activity;
    int64_t idle_since_us;

    /* While it is parked. */
    char *seen_stamp;           /* Of its managed save when libvirt was last asked, or NULL. */
    struct halite_error damage; /* Of the file with that stamp. */
    int64_t retry_us;           /* No packet wakes it before this. */
    unsigned failure_count;

    /* Until its restore is over. */
    struct memory_ticket ticket;
    bool lacks_memory; /* Part of its image cannot be read, and QEMU's monitor may be waiting. */
};

/* Makes sure of `domain`. */
bool guest_connect(struct guest *g, struct halite_error *err);
void guest_disconnect(struct guest *g);
/* That of `domain`, or NULL. */
virConnect *guest_connection(const struct guest *g);

const char *guest_name(const struct guest *g);

/* Writes the record. A failure is a note. */
void guest_commit(struct guest *g);

/* Sets the record's "error", "waiting" or "warning", which NULL removes. A new one is logged. */
void guest_report(struct guest *g, const char *key, const char *text);

/* Replaces the ports by ones on the running guest's taps. Returns their description. */
json_object *guest_watch(struct guest *g, xmlDoc *live, enum stand_in_mode mode,
                         struct halite_error *err);

/* Gives its new managed save the settings that suit a parked guest. A failure is a note. */
void guest_set_up_restore(struct guest *g);

#endif
