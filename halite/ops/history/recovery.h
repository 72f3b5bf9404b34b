/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The kinds of job on a domain's disks, and how each is finished or undone. */
#ifndef HALITE_OPS_HISTORY_RECOVERY_H
#define HALITE_OPS_HISTORY_RECOVERY_H

#include "halite/ops/history/history.h"

/* job_run(), for the intent that the caller has put in the catalogue and not yet committed. */
bool history_run_job(struct history *h, job_step_fn *step, void *opaque, struct halite_error *err);

/* For a step: keeps a guest that is started meanwhile from writing to a layer, until the job ends.
 */
bool history_lock_layer(struct history *h, const char *path, struct halite_error *err);

/*
 * For the start of a command: finishes or undoes the job of one that was killed, and takes in what
 * others have done to the domain's disks.
 */
bool history_recover(struct history *h, struct halite_error *err);

/*
 * The layers of a checkpoint file belong with that file, so its job claims them only in case it is
 * killed. After the job, this gives up all but the first `count` claims, and commits.
 */
void history_release_claims(struct history *h, guint count);

#endif
