/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A keeper: a process that runs the guard of one image. It is apart from the worker, which goes at
 * the first trouble, and lasts until the client closes its socket.
 */
#ifndef HALITED_KEEPER_H
#define HALITED_KEEPER_H

#include "halite/base/error.h"

/* For a privileged process with one thread. Returns the client's end of its socket, or -1. */
int keeper_start(int image_fd, bool has_leases, struct halite_error *err);

#endif
