/*
 * halite-save and halite-trace, from the command until they are over
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_JOB_H
#define QEMU_MIGRATION_HALITE_JOB_H

/* These return once the instant is captured. */
void coroutine_fn qemu_halite_job_save(const char *uri, uint32_t trace_ms,
                                       const char *hashes, const char *parent,
                                       Error **errp);
void coroutine_fn qemu_halite_job_trace(uint32_t trace_ms, Error **errp);

/* Whether the machine allows halite-save, apart from one under way. */
bool qemu_halite_job_can_save(Error **errp);
/* Whether a job is under way that lets the guest run. */
bool qemu_halite_job_is_lazy(void);

#endif
