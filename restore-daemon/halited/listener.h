/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halited's socket, and who may use it. */
#ifndef HALITED_LISTENER_H
#define HALITED_LISTENER_H

#include <sys/socket.h>

#include "halite/base/error.h"

#define NO_GROUP ((gid_t)-1)

/* The socket that systemd passed, or -1. */
int listener_inherited(void);

/* Replaces a socket that nobody listens on, and nothing else. Returns -1 on failure. */
int listener_open(const char *path, gid_t group, struct halite_error *err);

/* Admits root, our own user and members of the group, whatever the socket's mode has become. */
bool listener_admits(int socket, gid_t group, struct ucred *peer, struct halite_error *err);

#endif
