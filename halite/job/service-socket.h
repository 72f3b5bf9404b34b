/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * How a command hands work to 'halite serve'. It puts the work on disk, and then calls the socket
 * of the service for its user and catalogue root. A call carries nothing, and only means "look".
 */
#ifndef HALITE_JOB_SERVICE_SOCKET_H
#define HALITE_JOB_SERVICE_SOCKET_H

#include "halite/base/glib.h"

/* As systemd passes a listening socket, and so does service_call(). */
#define SERVICE_LISTENER_FD 3

/* That service's runtime directory, for g_free(). */
char *service_directory(const char *root);
/* Makes it if need be, for this user alone. Returns an fd, or -1. */
int service_open_directory(const char *root, struct halite_error *err);

/* Returns -1 on failure, as when a service listens already. */
int service_listen(const char *root, struct halite_error *err);

/* Starts the service if nothing listens. With `waits`, it has seen the work on return. */
bool service_call(const char *root, bool waits, struct halite_error *err);
/* The other end of that. It calls `look` first, unless the caller is another user. */
void service_answer(int listener, void (*look)(void));

#endif
