/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/job/lock.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

struct domain_lock {
    char *path;
    int fd;
};

int lock_file_take(const char *path, int operation)
{
    for (;;) {
        AUTO_CLOSE int fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
        struct stat status;

        if (fd < 0 || flock(fd, operation | LOCK_NB) < 0 || fstat(fd, &status) < 0) {
            return -1;
        }
        if (status.st_nlink) {
            return take_fd(&fd);
        }
    }
}

struct domain_lock *domain_lock_take(const char *uuid, struct halite_error *err)
{
    /* The UUID may come from a file, in any spelling that libvirt takes. */
    g_autoptr(GString) digits = g_string_new(NULL);
    const char *directory = geteuid() == 0 ? "/run" : g_get_user_runtime_dir();

    for (const char *at = uuid; *at; at++) {
        if (g_ascii_isxdigit(*at)) {
            g_string_append_c(digits, g_ascii_tolower(*at));
        }
    }
    g_autofree char *path = g_strdup_printf("%s/halite-%s.lock", directory, digits->str);
    int fd = lock_file_take(path, LOCK_EX);

    if (fd >= 0) {
        struct domain_lock lock = { g_steal_pointer(&path), fd };

        return g_memdup2(&lock, sizeof(lock));
    }
    if (errno != EWOULDBLOCK) {
        return halite_fail_errno_null(err, errno, "cannot lock %s", path);
    }
    halite_error_set(err, HALITE_INVALID,
                     "another checkpoint or restore of this domain is under way; try again when it "
                     "has finished");
    err->os_errno = EWOULDBLOCK;
    return NULL;
}

void domain_lock_free(struct domain_lock *lock)
{
    if (lock) {
        unlink(lock->path);
        close(lock->fd);
        g_free(lock->path);
        g_free(lock);
    }
}
