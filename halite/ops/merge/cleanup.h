/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Merges and deletes what nothing needs any more, and keeps chains short. */
#ifndef HALITE_OPS_MERGE_CLEANUP_H
#define HALITE_OPS_MERGE_CLEANUP_H

#include "halite/ops/history/history.h"

/*
 * A step that fails does not stop the others, and loses nothing: the next call tries it again.
 * Unless `kept` is NULL, it gets a line for each reason that a layer has had to stay.
 */
bool cleanup_layers(struct history *h, GPtrArray *kept, struct halite_error *err);

/* The same after a job that has done its own work, so that a failure is only a warning. */
bool cleanup_after_job(struct history *h, GPtrArray *kept);

/* Makes room in the chain of one of the domain's disks for another overlay. */
bool cleanup_shorten_chain(struct history *h, const char *target, struct halite_error *err);

#endif
