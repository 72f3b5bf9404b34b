/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/block-job.h"

#include "halite/job/interrupt.h"

enum {
    POLL_US = 20 * 1000,
    PIVOT_TRIES = 500
};

bool block_job_await(virDomain *domain, const char *target, struct halite_error *err)
{
    virDomainBlockJobInfo job;
    int count;

    while ((count = virDomainGetBlockJobInfo(domain, target, &job, 0)) == 1) {
        if (!interrupt_check(err)) {
            return false;
        }
        g_usleep(POLL_US);
    }
    return count == 0 || virt_fail(err, "cannot follow the block job of disk %s", target);
}

bool block_job_pivot(virDomain *domain, const char *target, bool is_interruptible,
                     struct halite_error *err)
{
    virDomainBlockJobInfo job;

    for (int tries = 0; virDomainGetBlockJobInfo(domain, target, &job, 0) == 1; g_usleep(POLL_US)) {
        if (is_interruptible && !interrupt_check(err)) {
            return false;
        }
        if (job.cur != job.end) {
            continue;
        }
        /* The figures can agree a moment before the job is ready. */
        if (virDomainBlockJobAbort(domain, target, VIR_DOMAIN_BLOCK_JOB_ABORT_PIVOT) == 0) {
            return true;
        }
        if (++tries == PIVOT_TRIES) {
            return virt_fail(err, "cannot move disk %s", target);
        }
    }
    return halite_fail(err, HALITE_IO, "the block job of disk %s failed; is its file system full?",
                       target);
}
