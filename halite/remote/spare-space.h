/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A file of zeros that pushes keep in a directory, so that a delete can still write its index on a
 * full disk.
 */
#ifndef HALITE_REMOTE_SPARE_SPACE_H
#define HALITE_REMOTE_SPARE_SPACE_H

#include "halite/remote/storage/remote-kind.h"

/* Makes it, or makes it as large as the index now needs. Returns whether there was room for that.
 */
bool halite_spare_space_keep(struct halite_remote *remote);
/* Gives it up, unless there is as much room again. */
void halite_spare_space_release(struct halite_remote *remote);
bool halite_spare_space_remove(struct halite_remote *remote, struct halite_error *err);

#endif
