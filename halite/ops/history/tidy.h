/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Merges and deletes what nothing needs any more, and keeps chains short. */
#ifndef HALITE_OPS_HISTORY_TIDY_H
#define HALITE_OPS_HISTORY_TIDY_H

#include "halite/ops/history/history.h"

/*
 * A step that fails does not stop the others, and loses nothing: the next call tries it again.
 * Unless `kept` is NULL, it gets a line for each reason that a layer has had to stay.
 */
bool tidy_disks(struct history *h, GPtrArray *kept, struct halite_error *err);

/* Makes room in the chain of one of the domain's disks for another overlay. */
bool tidy_shorten(struct history *h, const char *target, struct halite_error *err);

#endif
