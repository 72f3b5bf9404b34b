/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A pipe whose contents a thread appends to a file. QEMU is given a pipe, as libvirt gives it one,
 * because AppArmor does not let it write even an open file that its profile does not name.
 */
#ifndef HALITE_JOB_RELAY_H
#define HALITE_JOB_RELAY_H

#include "halite/base/util.h"

/* `file` is borrowed. The caller closes *pipe_fd. After a failed write, the pipe is broken. */
struct relay *relay_start(int file, int *pipe_fd, struct halite_error *err);

/* Writes what is still in the pipe, and reports whether all went well. Call it once at most. */
bool relay_finish(struct relay *relay, struct halite_error *err);
void relay_free(struct relay *relay);
DEFINE_AUTO(relay)

#endif
