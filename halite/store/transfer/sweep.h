/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Removes from a remote what none of its checkpoints needs. */
#ifndef HALITE_TRANSFER_SWEEP_H
#define HALITE_TRANSFER_SWEEP_H

#include "halite/store/transfer/locks.h"

struct halite_swept {
    _Atomic uint64_t freed_bytes;
    bool is_empty; /* It has no checkpoint. */
};

/* `lock` is a sweep's. Unless it can tell what every checkpoint needs, it removes nothing. */
bool halite_sweep(struct halite_transfer *transfer, struct halite_lock *lock,
                  struct halite_swept *swept, struct halite_error *err);

#endif
