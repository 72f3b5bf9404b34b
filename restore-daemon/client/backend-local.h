/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The engine in this process, for the back ends that build on it or fall back on it. */
#ifndef HALITE_BACKEND_LOCAL_H
#define HALITE_BACKEND_LOCAL_H

#include "restore-daemon/client/backend.h"

bool halite_local_start(struct halite_restore *restore, struct halite_error *err);
enum halite_fill halite_local_poll(struct halite_restore *restore, struct halite_error *err);
void halite_local_stop(struct halite_restore *restore);

/*
 * Starts it in place of a process of halited, reading faults from `uffd`. `cause` says how that
 * process failed, unless the reason is that another copy of the image was offered. Returns RUNNING,
 * or FATAL with the reason in `cause`.
 */
enum halite_fill halite_local_take_over(struct halite_restore *restore, const char *from, int uffd,
                                        struct halite_error *cause);

#endif
