/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Read-only disks are not part of a checkpoint, which only names them. The exception is an image
 * that no lasting name leads to: one that has been deleted or replaced under the running guest, or
 * another checkpoint's copy of such. The checkpoint gets a copy, or a hard link, in its directory.
 */
#ifndef HALITE_OPS_HISTORY_MEDIA_H
#define HALITE_OPS_HISTORY_MEDIA_H

#include "halite/ops/history/history.h"

/* For an active domain. Returns the paths of the copies, by those they replace. */
GHashTable *media_keep(const struct history *h, const struct halite_checkpoint *checkpoint,
                       struct halite_error *err);

/* Makes the XML of the checkpoint's machine name the copies. */
void media_redirect(const struct history *h, GHashTable *copies, xmlDoc *machine);

#endif
