/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Removes the files of ephemeral clones when they stop. libvirt has nothing to do that with. */
#ifndef HALITE_OPS_CLONE_WATCH_H
#define HALITE_OPS_CLONE_WATCH_H

#include "halite/virt/connection.h"

/* Leaves a process behind that runs watch_run() on these UUIDs. */
bool watch_spawn(virConnect *connection, const GPtrArray *uuids, struct halite_error *err);

/* Returns when the clone list has none of them. `uuids` ends with NULL. */
bool watch_run(const char *uri, char **uuids, struct halite_error *err);

#endif
