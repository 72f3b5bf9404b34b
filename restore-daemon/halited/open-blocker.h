/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * An open blocker: a process that runs the guard of one image. It is apart from the worker, which
 * goes at the first trouble, and lasts until the client closes its socket.
 */
#ifndef HALITED_OPEN_BLOCKER_H
#define HALITED_OPEN_BLOCKER_H

#include "halite/base/error.h"

/* For a privileged process with one thread. Returns the client's end of its socket, or -1. */
int open_blocker_start(int image_fd, bool has_leases, struct halite_error *err);

#endif
