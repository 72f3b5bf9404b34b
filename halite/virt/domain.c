/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/domain.h"
#include "halite/job/interrupt.h"
#include "halite/virt/events.h"
#include <errno.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

enum {
    RETRY_MS = 25
};

int virt_state(virDomain *domain)
{
    int state;

    return virDomainGetState(domain, &state, NULL, 0) == 0 ? state : VIR_DOMAIN_NOSTATE;
}

bool virt_is_active(virDomain *domain)
{
    return virDomainIsActive(domain) == 1;
}

bool virt_has_stopped(virDomain *domain)
{
    return virDomainIsActive(domain) == 0;
}

int virt_state_is(virDomain *domain, int state, int reason)
{
    int actual, why;

    return virDomainGetState(domain, &actual, &why, 0) < 0 ? -1 : actual == state && why == reason;
}

int virt_is_persistent(virDomain *domain)
{
    return virDomainIsPersistent(domain);
}

int virt_has_managed_save(virDomain *domain)
{
    return virDomainHasManagedSaveImage(domain, 0);
}

bool virt_await_job(virDomain *domain, struct halite_error *err)
{
    AUTO(virt_watch) *watch = virt_watch_new(virDomainGetConnect(domain), domain, VIRT_LIFECYCLE);
    virDomainJobInfo job;

    while (virDomainGetJobInfo(domain, &job) == 0 &&
           (job.type != VIR_DOMAIN_JOB_NONE ||
            virt_state_is(domain, VIR_DOMAIN_PAUSED, VIR_DOMAIN_PAUSED_STARTING_UP) == 1)) {
        if (!virt_watch_wait(watch, err)) {
            return false;
        }
    }
    return true;
}

struct job {
    virDomain *domain;
    int over_fd; /* An eventfd that tells the watcher to end. */
    int any_fd;  /* An epoll of that, and of those that cancel the job. */
};

/* libvirt would go on with the save after we had gone. It cannot abort one that has not begun. */
static void *abort_on_interrupt(void *opaque)
{
    const struct job *job = opaque;

    interrupt_wait(job->any_fd, -1, IGNORE_ERROR);
    for (int wait_ms = 0; poll(&(struct pollfd){ job->over_fd, POLLIN, 0 }, 1, wait_ms) == 0 &&
                          virDomainAbortJob(job->domain) < 0;) {
        wait_ms = RETRY_MS;
    }
    return NULL;
}

bool virt_save(virDomain *domain, const char *path, struct halite_error *err)
{
    return virt_save_unless(domain, path, NULL, 0, err);
}

bool virt_save_unless(virDomain *domain, const char *path, const int *fds, size_t fd_count,
                      struct halite_error *err)
{
    AUTO_CLOSE int over_fd = eventfd(0, EFD_CLOEXEC), any_fd = epoll_create1(EPOLL_CLOEXEC);
    struct job job = { domain, over_fd, any_fd };
    pthread_t watcher;

    for (size_t i = 0; i <= fd_count; i++) {
        if (epoll_ctl(any_fd, EPOLL_CTL_ADD, i < fd_count ? fds[i] : over_fd,
                      &(struct epoll_event){ .events = EPOLLIN }) < 0) {
            return halite_fail_errno(err, errno, "cannot watch the save");
        }
    }
    if (!halite_thread_start(&watcher, "watcher", abort_on_interrupt, &job, err)) {
        return false;
    }
    bool saved = (path ? virDomainSave(domain, path) : virDomainManagedSave(domain, 0)) == 0 ||
                 virt_fail(err, "cannot save the domain");

    halite_event_signal(over_fd);
    pthread_join(watcher, NULL);
    return saved;
}

bool virt_pause(virDomain *domain)
{
    return virDomainSuspend(domain) == 0;
}

bool virt_resume(virDomain *domain)
{
    return virDomainResume(domain) == 0;
}

bool virt_power_off(virDomain *domain)
{
    return virDomainDestroy(domain) == 0;
}

bool virt_start(virDomain *domain)
{
    return virDomainCreate(domain) == 0;
}

bool virt_boot(virConnect *connection, const char *xml, bool is_paused)
{
    /* virDomainCreate() would resume the managed save, or with a flag remove it beforehand. */
    g_autoptr(virDomain) domain =
        virDomainCreateXML(connection, xml, is_paused ? VIR_DOMAIN_START_PAUSED : 0);

    return domain;
}

bool virt_restore(virConnect *connection, const char *path, const char *xml, unsigned flags)
{
    return virDomainRestoreFlags(connection, path, xml, flags) == 0;
}

bool virt_remove_managed_save(virDomain *domain)
{
    return virDomainManagedSaveRemove(domain, 0) == 0;
}

bool virt_undefine(virDomain *domain, bool keeps_tpm)
{
    unsigned tpm = keeps_tpm ? VIR_DOMAIN_UNDEFINE_KEEP_TPM : VIR_DOMAIN_UNDEFINE_TPM;

    return virDomainUndefineFlags(domain, VIR_DOMAIN_UNDEFINE_KEEP_NVRAM | tpm) == 0;
}
