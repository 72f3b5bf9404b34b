/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/block-job.h"

#include "halite/job/interrupt.h"
#include "halite/virt/disk-element.h"
#include "halite/virt/events.h"

static struct virt_watch *watch_jobs(virDomain *domain)
{
    return virt_watch_new(virDomainGetConnect(domain), domain, VIRT_BLOCK_JOB | VIRT_LIFECYCLE);
}

/* That it is over does not mean that it has worked. */
static bool await_end(virDomain *domain, const char *target, struct halite_error *err)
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

/* Waits until a copy or an active commit is ready, and moves the guest to its destination. */
static bool pivot(virDomain *domain, const char *target, bool is_interruptible,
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

bool block_job_pull(virDomain *domain, const char *target, const char *base,
                    struct halite_error *err)
{
    return virDomainBlockRebase(domain, target, base, 0, 0) < 0
               ? virt_fail(err, "cannot start a block pull on disk %s", target)
               : await_end(domain, target, err);
}

bool block_job_commit(virDomain *domain, const char *target, const char *base,
                      struct halite_error *err)
{
    return virDomainBlockCommit(domain, target, base, NULL, 0, VIR_DOMAIN_BLOCK_COMMIT_ACTIVE) < 0
               ? virt_fail(err, "cannot start a block commit on disk %s", target)
               : pivot(domain, target, true, err);
}

bool block_job_commit_top(virDomain *domain, const char *target, struct halite_error *err)
{
    unsigned flags = VIR_DOMAIN_BLOCK_COMMIT_ACTIVE | VIR_DOMAIN_BLOCK_COMMIT_SHALLOW;

    return virDomainBlockCommit(domain, target, NULL, NULL, 0, flags) < 0
               ? virt_fail(err, "libvirt cannot commit it")
               : pivot(domain, target, false, err);
}

bool block_job_begin_copy(virDomain *domain, const char *target, xmlDoc *disk, unsigned flags)
{
    g_autofree char *xml = xml_format(disk);

    return virDomainBlockCopy(domain, target, xml, NULL, 0,
                              flags | VIR_DOMAIN_BLOCK_COPY_TRANSIENT_JOB) == 0;
}

bool block_job_copy_top(virDomain *domain, const char *target, xmlDoc *disk,
                        struct halite_error *err)
{
    return block_job_begin_copy(domain, target, disk,
                                VIR_DOMAIN_BLOCK_COPY_SHALLOW | VIR_DOMAIN_BLOCK_COPY_REUSE_EXT)
               ? pivot(domain, target, true, err)
               : virt_fail(err, "cannot start a block copy of disk %s", target);
}

bool block_job_abort(virDomain *domain, const char *target, bool only_pull,
                     struct halite_error *err)
{
    virDomainBlockJobInfo job;

    if (virDomainGetBlockJobInfo(domain, target, &job, 0) != 1 ||
        (only_pull && job.type != VIR_DOMAIN_BLOCK_JOB_TYPE_PULL)) {
        return true;
    }
    /* It fails if the job is pivoting, or has just ended. */
    return virDomainBlockJobAbort(domain, target, 0) == 0 || await_end(domain, target, err);
}
