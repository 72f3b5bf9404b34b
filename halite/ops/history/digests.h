/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The digests of a checkpoint's frozen disks. */
#ifndef HALITE_OPS_HISTORY_DIGESTS_H
#define HALITE_OPS_HISTORY_DIGESTS_H

#include "halite/ops/history/history.h"

/* The first time, this reads whole disks. So it comes last, and the checkpoint stands without. */
void history_add_digests(const struct history *h, struct halite_checkpoint *checkpoint);

#endif
