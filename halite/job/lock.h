/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Lets one of a user's commands at a time change a domain's disks and definition. */
#ifndef HALITE_JOB_LOCK_H
#define HALITE_JOB_LOCK_H

#include "halite/base/glib.h"

/* Fails with os_errno EWOULDBLOCK if another command has it. The domain need not exist. */
struct domain_lock;
struct domain_lock *domain_lock_take(const char *uuid, struct halite_error *err);
void domain_lock_free(struct domain_lock *lock);
DEFINE_AUTO(domain_lock)

#endif
