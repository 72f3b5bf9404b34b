/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* One limit for all that this process sends to remotes and reads from them. For any thread. */
#ifndef HALITE_REMOTE_STORAGE_BANDWIDTH_H
#define HALITE_REMOTE_STORAGE_BANDWIDTH_H

#include "halite/base/glib.h"

/* Below this, a server could time out a connection that waits for its turn. */
#define HALITE_LEAST_BANDWIDTH (64 * KIB)

/* Bytes per second, or 0 for no limit. Set it before the first transfer. */
extern uint64_t halite_bandwidth_limit;

/* Waits for as long as these bytes take at the limit, or until the command is interrupted. */
void halite_bandwidth_spend(uint64_t bytes);

#endif
