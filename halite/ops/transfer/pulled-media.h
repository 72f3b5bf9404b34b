/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* ROOT/media, where pulls put the read-only disks and kernels that all domains share. */
#ifndef HALITE_OPS_TRANSFER_PULLED_MEDIA_H
#define HALITE_OPS_TRANSFER_PULLED_MEDIA_H

#include "halite/ops/history/history.h"
#include "halite/remote/manifest.h"

/* Where this host keeps a medium or a file to boot from. */
char *pulled_media_path(const struct history *h, const struct halite_part *part);

/* Whether that is there, and undamaged. It reads all of it. */
bool pulled_media_have(const struct history *h, const struct halite_part *part);

/* Keeps pulled_media_tidy() off, until the fd is closed. -1 if there is no such directory. */
int pulled_media_hold(const struct history *h);

/*
 * Once nothing is left of the domain, removes what no other domain, snapshot or checkpoint names.
 * In any doubt, it removes nothing.
 */
void pulled_media_tidy(const struct history *h);

#endif
