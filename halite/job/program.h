/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Runs another program to ask it something. */
#ifndef HALITE_JOB_PROGRAM_H
#define HALITE_JOB_PROGRAM_H

#include "halite/base/glib.h"

/*
 * Fails unless it exits with 0: with HALITE_IO if it could not be run, and else with
 * HALITE_UNSUPPORTED and its complaint as the message. `output` may be NULL.
 */
bool program_run(const char *const *argv, char **output, struct halite_error *err);
/* For one that may take long, and can be ended at any moment: an interrupt does that. */
bool program_run_long(const char *const *argv, struct halite_error *err);

/*
 * Starts a server, which is killed when the calling thread ends. It gets `fds` from 3 on, the first
 * as its listening socket in systemd's way, and no variable but PATH. Returns its id, or 0.
 */
pid_t program_start_server(const char *const *argv, const int *fds, unsigned count,
                           struct halite_error *err);

#endif
