/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Keeps pushes, which count on objects that no checkpoint names yet, apart from sweeps, which
 * remove such objects. Any number of either may run together, on any hosts. It takes only a remote
 * whose listings show what has been put. docs/transfer.md has the protocol.
 */
#ifndef HALITE_TRANSFER_LOCKS_H
#define HALITE_TRANSFER_LOCKS_H

#include "halite/store/transfer/objects.h"

enum halite_lock_kind {
    HALITE_LOCK_PUSH,
    HALITE_LOCK_SWEEP
};

/* Waits for those of the other kind, after one call of `waits`. A thread then keeps it fresh. */
struct halite_lock *halite_lock_take(struct halite_transfer *transfer, enum halite_lock_kind kind,
                                     void (*waits)(void), struct halite_error *err);

/* Fails, for good, once others may soon take it for abandoned. For any thread. */
bool halite_lock_check(struct halite_lock *lock, struct halite_error *err);
/* The same, and asks the remote whether it is still there. */
bool halite_lock_confirm(struct halite_lock *lock, struct halite_error *err);

void halite_lock_free(struct halite_lock *lock);
DEFINE_AUTO(halite_lock)

#endif
