/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Lets one of a user's commands at a time change a domain's disks and definition. */
#ifndef HALITE_JOB_LOCK_H
#define HALITE_JOB_LOCK_H

#include "halite/base/glib.h"

/*
 * flock() without waiting, for a file that its holder may remove: one that has lost its name locks
 * nothing, and is made anew. Returns an fd, or -1 with errno set.
 */
int lock_file_take(const char *path, int operation);

/* Fails with os_errno EWOULDBLOCK if another command has it. The domain need not exist. */
struct domain_lock;
struct domain_lock *domain_lock_take(const char *uuid, struct halite_error *err);
void domain_lock_free(struct domain_lock *lock);
DEFINE_AUTO(domain_lock)

#endif
