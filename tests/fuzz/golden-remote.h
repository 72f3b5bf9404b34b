/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A remote in memory that starts as a copy of a golden one, so that hashes lead somewhere. */
#ifndef HALITE_FUZZ_GOLDEN_REMOTE_H
#define HALITE_FUZZ_GOLDEN_REMOTE_H

#include "halite/remote/objects.h"

/* Forgets all that was put since the last call. The result is not to be freed. */
struct halite_transfer *golden_remote_reset(void);

/* Stores the bytes under their hash. */
struct halite_object golden_remote_add(struct halite_transfer *transfer, const void *bytes,
                                       size_t length);

#endif
