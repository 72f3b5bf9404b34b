/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Runs the block jobs of a running domain's disks. An interrupt leaves the job running. */
#ifndef HALITE_VIRT_BLOCK_JOB_H
#define HALITE_VIRT_BLOCK_JOB_H

#include "halite/virt/xml.h"

/* Returns when the job is over, which does not mean that it has worked. */
bool block_job_pull(virDomain *domain, const char *target, const char *base,
                    struct halite_error *err);

/* These move the guest to the destination. That of a copy is a <disk>, whose image exists. */
bool block_job_commit(virDomain *domain, const char *target, const char *base,
                      struct halite_error *err);
bool block_job_copy_top(virDomain *domain, const char *target, xmlDoc *disk,
                        struct halite_error *err);
/* Commits the top layer to the next. It is for undoing a job, and so cannot be interrupted. */
bool block_job_commit_top(virDomain *domain, const char *target, struct halite_error *err);

/* Does not wait. `flags` are virDomainBlockCopyFlags. After a failure, call virt_fail(). */
bool block_job_begin_copy(virDomain *domain, const char *target, xmlDoc *disk, unsigned flags);
/* Ends the disk's job, if it has one. */
bool block_job_abort(virDomain *domain, const char *target, bool only_pull,
                     struct halite_error *err);

#endif
