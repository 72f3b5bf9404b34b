/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Picks the kind of remote that a URL names. A new kind is one line of the table in remote.c. */
#ifndef HALITE_REMOTE_STORAGE_REMOTE_H
#define HALITE_REMOTE_STORAGE_REMOTE_H

#include "halite/remote/storage/remote-kind.h"

/* Takes a URL, or a directory's path. With `creates`, a directory is made. */
struct halite_remote *halite_remote_open(const char *url, bool creates, struct halite_error *err);

/* Whether another process needs this NAME=VALUE of the environment to open the same remote. */
bool halite_remote_needs_variable(const char *url, const char *variable);

#endif
