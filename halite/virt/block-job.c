/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/block-job.h"

#include "halite/job/interrupt.h"
#include "halite/virt/disk-element.h"
#include "halite/virt/events.h"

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

    while (virDomainGetBlockJobInfo(domain, target, &job, 0) == 1) {
        g_autoptr(xmlDoc) live = xml_of_domain(domain, 0, err);
        xmlNode *element = live ? disk_element(live, target) : NULL;

        if (!live || (is_interruptible && !interrupt_check(err))) {
            return false;
        }
        /* The job's own figures seldom agree while the guest is writing. */
        if (element && xml_find(element, "mirror[@ready = 'yes']")) {
            return virDomainBlockJobAbort(domain, target, VIR_DOMAIN_BLOCK_JOB_ABORT_PIVOT) == 0 ||
                   virt_fail(err, "cannot pivot disk %s to its new image", target);
        }
        if (!virt_watch_wait(watch, is_interruptible ? err : NULL)) {
            return false;
        }
    }
    return halite_fail(err, HALITE_IO, "the block job of disk %s failed; is its file system full?",
                       target);
}
