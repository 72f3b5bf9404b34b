/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Makes the catalogue agree with what has happened. A step ends here in the same way whether it
 * worked, failed or was killed: by looking at the domain and the files.
 */
#ifndef HALITE_OPS_HISTORY_RECOVERY_H
#define HALITE_OPS_HISTORY_RECOVERY_H

#include "halite/ops/history/history.h"

/* job_run(), for the intent that the caller has put in the catalogue and not yet committed. */
bool history_run_job(struct history *h, job_step_fn *step, void *opaque, struct halite_error *err);

/* OLD: both go when all callers use history_run_job(). */
bool history_settle(struct history *h, bool has_worked, struct halite_error *err);
bool history_conclude(struct history *h, bool has_worked, struct halite_error *err);

/* For the start of a command: settles, and takes in what others have done to the domain's disks. */
bool history_recover(struct history *h, struct halite_error *err);
/* For the end of one on a checkpoint file: takes in its new overlays, and commits. */
void history_observe(struct history *h);

#endif
