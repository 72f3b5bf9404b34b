/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What a worker gives up before it looks at an image, and the others before they start. */
#ifndef HALITED_SANDBOX_H
#define HALITED_SANDBOX_H

#include <sys/types.h>

#include "halite/base/error.h"

struct identity {
    uid_t uid;
    gid_t gid;
};

/* Names a process that outlives its worker. A signal that is meant for halited then misses it. */
void sandbox_detach(const char *name);

/* Sets resource limits, and takes the identity if the process is root's. */
bool sandbox_drop_privileges(struct identity identity, struct halite_error *err);

/* Leaves every thread only the system calls that the engine makes, on the fds that it has. */
bool sandbox_seal_worker(struct halite_error *err);

/* The same, and the means to accept this many clones. */
#define SANDBOX_MAX_CLONES 4096u
bool sandbox_seal_template(struct halite_error *err);

/* Leaves what a guard needs: CAP_LEASE, and for a file without leases, sight of its openers. */
bool sandbox_seal_open_blocker(bool has_leases, struct halite_error *err);

/* Leaves the means to wait, to read, and to unregister memory from a userfaultfd. */
bool sandbox_seal_uffd_holder(struct halite_error *err);

#endif
