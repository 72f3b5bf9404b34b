/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Lets a command that pauses or changes a domain finish or undo its work when told to stop. */
#ifndef HALITE_JOB_INTERRUPT_H
#define HALITE_JOB_INTERRUPT_H

#include "halite/base/error.h"

/*
 * Returns in a child process, for which the ending signals, and the death of the parent by any
 * means, only make interrupt_check() fail. The parent passes signals on and exits as the child
 * does. Call it before there are threads.
 */
bool interrupt_guard(struct halite_error *err);

/* Fails with HALITE_CANCELLED once the command has been told to stop. */
bool interrupt_check(struct halite_error *err);

/* Waits until `fd`, which may be -1, can be read, or the time is up. Then does as the last. */
bool interrupt_wait(int fd, int timeout_ms, struct halite_error *err);

#endif
