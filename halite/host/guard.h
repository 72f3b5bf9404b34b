/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A guard blocks whoever opens a file for writing, for as long as it likes, before any truncation.
 * It is a fanotify group, which takes CAP_SYS_ADMIN. It sees only this host, and only open():
 * truncate(2) is for a lease to block.
 */
#ifndef HALITE_GUARD_H
#define HALITE_GUARD_H

#include "halite/base/error.h"

/*
 * Returns the group's fd, with the two ends of its socket; or -1. From now until the group is
 * closed, every open of the file waits for halite_guard_run(), the caller's own included. Never
 * give the fd to a less privileged process, which could open any file through it.
 */
int halite_guard_new(int fd, int ends[2], struct halite_error *err);

/*
 * Lets readers through, blocks writers, and sends a byte on `socket` when the first one waits. It
 * returns when the socket's other end is closed; closing the group then lets them go. It tells a
 * reader by being able to lease the file, or else by looking at the opener's system call.
 */
void halite_guard_run(int group, int socket);

#endif
