/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/client/image-lock.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/stat.h>

#include "halite/base/util.h"
#include "halite/host/guard.h"
#include "halite/host/lease.h"

#define RENEW_US 1000000

DEFINE_AUTO(halite_image_lock)

/* A guard in this process, which its thread owns. */
struct own_guard {
    int group, socket;
};

static void *run_own_guard(void *opaque)
{
    AUTO_FREE struct own_guard *guard = opaque;

    halite_guard_run(guard->group, guard->socket);
    close(guard->group);
    close(guard->socket);
    return NULL;
}

/* Returns our end of its socket, or -1. */
static int start_own_guard(int fd, struct halite_error *err)
{
    AUTO_FREE struct own_guard *guard = halite_alloc(1, sizeof(*guard), err);
    int ends[2];
    pthread_t thread;

    if (!guard || (guard->group = halite_guard_new(fd, ends, err)) < 0) {
        return -1;
    }
    guard->socket = ends[1];
    if (!halite_thread_start(&thread, "halite-guard", run_own_guard, guard, err)) {
        close(guard->group);
        close(ends[0]);
        close(ends[1]);
        return -1;
    }
    (void)TAKE(guard);
    pthread_detach(thread);
    return ends[0];
}

static int get_lease(int fd, struct halite_client *client)
{
    if (client && client->leased_fd >= 0) {
        return take_fd(&client->leased_fd);
    }
    /* A halited that could guard but not lease has tried all that we could. */
    int leased = client && client->guard_fd >= 0 ? -EACCES : halite_lease_take(fd);

    return client && leased == -EACCES ? -client->lease_errno : leased;
}

struct halite_image_lock *halite_image_lock_new(int fd, struct halite_client *client,
                                                struct halite_error *err)
{
    AUTO(halite_image_lock) *lock = halite_alloc(1, sizeof(*lock), err);

    if (!lock) {
        return NULL;
    }
    int leased = get_lease(fd, client);

    lock->guard_fd = client ? take_fd(&client->guard_fd) : -1;
    lock->leased = leased >= 0;
    lock->lease_errno = MAX(-leased, 0);
    lock->fd = lock->leased ? leased : fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (lock->fd < 0) {
        return halite_fail_errno_null(err, errno, "cannot keep the image open");
    }
    if (lock->guard_fd < 0 && (lock->leased || halite_lease_is_withheld(fd, lock->lease_errno))) {
        lock->guard_fd = start_own_guard(lock->fd, &lock->guard_error);
    }
    lock->guarded = lock->guard_fd >= 0;
    if (client && !lock->guarded) {
        halite_error_set(&lock->guard_error, HALITE_UNSUPPORTED,
                         "halited could not block writers; see its log, and restart it");
    } else if (!lock->guarded && lock->guard_error.os_errno == EPERM) {
        halite_error_set(&lock->guard_error, HALITE_UNSUPPORTED, "run halited");
    }
    return TAKE(lock);
}

void halite_image_lock_free(struct halite_image_lock *lock)
{
    if (!lock) {
        return;
    }
    if (lock->leased) {
        /* Works for the file's owner. Otherwise the lease ends with the worker's copy of the fd. */
        fcntl(lock->fd, F_SETLEASE, F_UNLCK);
    }
    close_fd(&lock->fd);
    close_fd(&lock->guard_fd);
    free(lock);
}

static const char *explain_lease(int os_errno)
{
    switch (os_errno) {
    case EAGAIN:
        return "another program has it open for writing; close that";
    case EACCES:
        return "QEMU does not own it, and no halited that may open it runs; run halited as root";
    case EMEDIUMTYPE:
        return "halited leases only bare images and libvirt's files; let QEMU own it";
    case EINVAL:
        return "its file system does not support leases; move it to another";
    default:
        return strerror(os_errno);
    }
}

bool halite_image_lock_is_firm(const struct halite_image_lock *lock, struct halite_error *why)
{
    if (!lock->leased && halite_lease_is_withheld(lock->fd, lock->lease_errno)) {
        return lock->guarded ||
               halite_fail(why, HALITE_UNSUPPORTED,
                           "on %s, no lease can keep other programs from writing to the image (%s, "
                           "or accept the risk with restore=lazy)",
                           halite_shared_fs_name(lock->fd), lock->guard_error.message);
    }
    return lock->leased || halite_fail(why, HALITE_UNSUPPORTED,
                                       "no lease can keep other programs from writing to the image "
                                       "(%s, or accept the risk with restore=lazy)",
                                       explain_lease(lock->lease_errno));
}

bool halite_image_lock_is_lasting(const struct halite_image_lock *lock, struct halite_error *why)
{
    struct stat status;

    /* It may have come between the lease and the guard. */
    if (lock->leased && halite_lease_is_broken(lock->fd)) {
        return halite_fail(why, HALITE_UNSUPPORTED,
                           "another program is about to write to the image");
    }
    /* Nobody can open a file that has no name. */
    return lock->guarded || (fstat(lock->fd, &status) == 0 && status.st_nlink == 0) ||
           halite_fail(why, HALITE_UNSUPPORTED,
                       "other programs can be kept from writing to the image only for "
                       "fs.lease-break-time (%s, or accept the risk with restore=lazy)",
                       lock->guard_error.message);
}

static void renew_guard(struct halite_image_lock *lock, const struct halite_daemon *daemon)
{
    AUTO(halite_client) *client = halite_client_connect(daemon, lock->fd, IGNORE_ERROR);

    lock->guard_fd = client && client->guard_fd >= 0 ? take_fd(&client->guard_fd)
                                                     : start_own_guard(lock->fd, IGNORE_ERROR);
    lock->guarded = lock->guard_fd >= 0;
    lock->renew_us = lock->guarded ? 0 : halite_now_us() + RENEW_US;
}

bool halite_image_lock_check(struct halite_image_lock *lock, const struct halite_daemon *daemon)
{
    struct pollfd guard = { lock->guard_fd, POLLIN, 0 };

    poll(&guard, 1, 0);
    if (guard.revents & POLLHUP) {
        close_fd(&lock->guard_fd);
        renew_guard(lock, daemon);
    } else if (lock->renew_us && halite_now_us() >= lock->renew_us) {
        renew_guard(lock, daemon);
    }
    return guard.revents == POLLIN || lock->renew_us ||
           (lock->leased && halite_lease_is_broken(lock->fd));
}
