/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Where this host's next verification of a share of a remote begins. It is kept on the host, since
 * whoever verifies may have no right to write to the remote.
 */
#ifndef HALITE_OPS_IMAGE_ROTATION_H
#define HALITE_OPS_IMAGE_ROTATION_H

#include "halite/base/glib.h"

/* `selection` tells apart the sets of checkpoints at one URL, and may be NULL. 0 at first. */
unsigned rotation_read(const char *url, const char *selection);
bool rotation_write(const char *url, const char *selection, unsigned slot,
                    struct halite_error *err);

#endif
