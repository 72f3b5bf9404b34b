/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* 'halite serve': does what has to go on after a command has ended. See docs/internals/service.md.
 */
#ifndef HALITE_SERVICE_SERVICE_H
#define HALITE_SERVICE_SERVICE_H

#include "halite/base/glib.h"

/* Returns when no work is left. */
bool service_run(struct halite_error *err);

/* The process that work_spawn() starts. */
bool service_run_worker(const char *kind, const char *uuid, struct halite_error *err);

/* For any other command: starts the service if there is work, and it is not running. */
void service_resume(void);

#endif
