/*
 * halite-save and halite-trace, from the command until they are over
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_JOB_H
#define QEMU_MIGRATION_HALITE_JOB_H

/* Whether the machine allows halite-save, apart from one under way. */
bool qemu_halite_job_can_save(Error **errp);
/* Whether a job is under way that lets the guest run. */
bool qemu_halite_job_is_lazy(void);

#endif
