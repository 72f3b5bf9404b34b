/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Waits for the block job of a running domain's disk. An interrupt leaves the job running. */
#ifndef HALITE_VIRT_BLOCK_JOB_H
#define HALITE_VIRT_BLOCK_JOB_H

#include "halite/virt/connection.h"

/* Until it is over, which does not mean that it has worked. */
bool block_job_await(virDomain *domain, const char *target, struct halite_error *err);

/* Until a copy or an active commit is ready, and then moves the guest to its destination. */
bool block_job_pivot(virDomain *domain, const char *target, bool is_interruptible,
                     struct halite_error *err);

#endif
