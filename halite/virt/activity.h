/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Whether a running domain is at work, or somebody is at work on it. */
#ifndef HALITE_VIRT_ACTIVITY_H
#define HALITE_VIRT_ACTIVITY_H

#include "halite/virt/xml.h"

struct activity {
    int64_t at_us; /* Monotonic. */
    uint64_t vcpu_ns, disk_requests, disk_bytes;
};

bool activity_sample(virDomain *domain, struct activity *sample, struct halite_error *err);

/* Whether it has used little of its processors and disks between the two. */
bool activity_is_low(const struct activity *before, const struct activity *after);

/* Such as a backup or a migration. */
bool activity_has_job(virDomain *domain);

/* Why it must go on running however idle it is, such as "its console is open"; or NULL. */
const char *activity_find_user(virDomain *domain, xmlDoc *live);

#endif
