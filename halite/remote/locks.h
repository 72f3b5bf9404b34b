/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Locks in a remote, for any number of hosts. They take only a remote whose listings show what has
 * been put. docs/internals/remotes.md has the protocol.
 */
#ifndef HALITE_REMOTE_LOCKS_H
#define HALITE_REMOTE_LOCKS_H

#include "halite/remote/objects.h"

enum halite_lock_kind {
    /* Pushes count on objects that no checkpoint names yet, and sweeps remove such objects. */
    HALITE_LOCK_PUSH,
    HALITE_LOCK_SWEEP,
    HALITE_LOCK_INDEX, /* One at a time, whatever the key; and after either of those. */
    HALITE_LOCK_LEASE, /* It holds nothing up, but sweeps leave its image's checkpoints. */
};

/* Waits for conflicting locks, and says so in a note. A thread then renews it. */
struct halite_lock *halite_lock_take(struct halite_transfer *transfer, enum halite_lock_kind kind,
                                     struct halite_error *err);

/* It protects the image if that has a reference after this call. */
struct halite_lock *halite_lock_lease(struct halite_transfer *transfer,
                                      const struct halite_object *image, struct halite_error *err);
/* A lease that outlives its process, for the next one with that id to go on with. It makes no
 * request itself: its thread puts it, and keeps trying. */
struct halite_lock *halite_lease_resume(struct halite_transfer *transfer,
                                        const struct halite_object *image, uint64_t id,
                                        struct halite_error *err);
uint64_t halite_lease_new_id(void);
/* For g_free(). */
char *halite_lease_tag(const struct halite_transfer *transfer, const struct halite_object *image);
/* For a sweep: the set of the tags of all leases. */
GHashTable *halite_lock_list_leases(struct halite_lock *lock, struct halite_error *err);

/* By the remote's clock. */
int64_t halite_lock_taken_s(const struct halite_lock *lock);

/* Fails, for good, once others may soon take it for abandoned. For any thread. */
bool halite_lock_check(struct halite_lock *lock, struct halite_error *err);
/* The same, and asks the remote whether it is still there. */
bool halite_lock_confirm(struct halite_lock *lock, struct halite_error *err);
/* The same, with its answer. */
bool halite_lock_stat(struct halite_lock *lock, struct halite_stored *stored,
                      struct halite_error *err);

void halite_lock_free(struct halite_lock *lock);
DEFINE_AUTO(halite_lock)

#endif
