/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/libvirt-save.h"

#include <stdatomic.h>

#include "halite/job/interrupt.h"

enum {
    POLL_US = 25 * 1000
};

struct job {
    virDomain *domain;
    atomic_bool over; /* Tells the watcher to end. */
};

/* libvirt would go on with the save after we had gone. */
static void *abort_on_interrupt(void *opaque)
{
    struct job *job = opaque;
    struct halite_error ignored;

    for (; !atomic_load(&job->over); g_usleep(POLL_US)) {
        if (!interrupt_check(&ignored) && virDomainAbortJob(job->domain) == 0) {
            break;
        }
    }
    return NULL;
}

bool libvirt_save(virDomain *domain, const char *path, struct halite_error *err)
{
    struct job job = { domain, false };
    pthread_t watcher;

    if (!halite_thread_start(&watcher, "watcher", abort_on_interrupt, &job, err)) {
        return false;
    }
    bool saved = (path ? virDomainSave(domain, path) : virDomainManagedSave(domain, 0)) == 0 ||
                 virt_fail(err, "cannot save the domain");

    atomic_store(&job.over, true);
    pthread_join(watcher, NULL);
    return saved;
}
