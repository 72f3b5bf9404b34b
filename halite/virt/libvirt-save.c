/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/libvirt-save.h"

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>

#include "halite/job/interrupt.h"

enum {
    RETRY_MS = 25
};

struct job {
    virDomain *domain;
    int over_fd; /* An eventfd that tells the watcher to end. */
};

/* libvirt would go on with the save after we had gone. It cannot abort one that has not begun. */
static void *abort_on_interrupt(void *opaque)
{
    const struct job *job = opaque;
    struct halite_error ignored;

    while (!interrupt_wait(job->over_fd, -1, &ignored) && virDomainAbortJob(job->domain) < 0 &&
           poll(&(struct pollfd){ job->over_fd, POLLIN, 0 }, 1, RETRY_MS) == 0) {
    }
    return NULL;
}

bool libvirt_save(virDomain *domain, const char *path, struct halite_error *err)
{
    AUTO_CLOSE int over_fd = eventfd(0, EFD_CLOEXEC);
    struct job job = { domain, over_fd };
    pthread_t watcher;

    if (over_fd < 0) {
        return halite_fail_errno(err, errno, "cannot make an eventfd");
    }
    if (!halite_thread_start(&watcher, "watcher", abort_on_interrupt, &job, err)) {
        return false;
    }
    bool saved = (path ? virDomainSave(domain, path) : virDomainManagedSave(domain, 0)) == 0 ||
                 virt_fail(err, "cannot save the domain");

    eventfd_write(over_fd, 1);
    pthread_join(watcher, NULL);
    return saved;
}
