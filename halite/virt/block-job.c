/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/block-job.h"

#include "halite/job/interrupt.h"
#include "halite/virt/events.h"

#define PIVOT_TIMEOUT_US (10 * G_TIME_SPAN_SECOND)

static struct virt_watch *watch_jobs(virDomain *domain)
{
    return virt_watch_new(virDomainGetConnect(domain), domain, VIRT_BLOCK_JOB | VIRT_LIFECYCLE);
}

bool block_job_await(virDomain *domain, const char *target, struct halite_error *err)
{
    AUTO(virt_watch) *watch = watch_jobs(domain);
    virDomainBlockJobInfo job;
    int count;

    while ((count = virDomainGetBlockJobInfo(domain, target, &job, 0)) == 1) {
        if (!virt_watch_wait(watch, err)) {
            return false;
        }
    }
    return count == 0 || virt_fail(err, "cannot query the block job of disk %s", target);
}

bool block_job_pivot(virDomain *domain, const char *target, bool is_interruptible,
                     struct halite_error *err)
{
    AUTO(virt_watch) *watch = watch_jobs(domain);
    virDomainBlockJobInfo job;

    for (int64_t deadline_us = 0; virDomainGetBlockJobInfo(domain, target, &job, 0) == 1;) {
        if (is_interruptible && !interrupt_check(err)) {
            return false;
        }
        if (job.cur == job.end) {
            if (virDomainBlockJobAbort(domain, target, VIR_DOMAIN_BLOCK_JOB_ABORT_PIVOT) == 0) {
                return true;
            }
            /* The figures can agree a moment before the job is ready. */
            deadline_us = deadline_us ?: g_get_monotonic_time() + PIVOT_TIMEOUT_US;
            if (g_get_monotonic_time() > deadline_us) {
                return virt_fail(err, "cannot pivot disk %s to its new image", target);
            }
        }
        if (!virt_watch_wait(watch, is_interruptible ? err : NULL)) {
            return false;
        }
    }
    return halite_fail(err, HALITE_IO, "the block job of disk %s failed; is its file system full?",
                       target);
}
