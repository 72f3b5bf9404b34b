/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/lease.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>

#include "halite/base/util.h"

#define DEFAULT_GRACE_S 45

int halite_lease_take(int fd)
{
    int flags = fcntl(fd, F_GETFL);
    struct stat status;
    char path[32];

    if (flags < 0 || flags & O_PATH || (flags & O_ACCMODE) == O_WRONLY ||
        (flags & O_ACCMODE) == O_ACCMODE) {
        return -EBADF;
    }
    /* Files of /proc and /sys, which take no space, tell a privileged opener more. */
    if (fstat(fd, &status) < 0 || !S_ISREG(status.st_mode) || !status.st_blocks) {
        return -EINVAL;
    }
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    AUTO_CLOSE int leased = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);

    /* The lease is polled, so its signal is made one that is ignored, and then sent to nobody. */
    if (leased < 0 || fcntl(leased, F_SETFL, 0) < 0 || fcntl(leased, F_SETSIG, SIGURG) < 0 ||
        fcntl(leased, F_SETLEASE, F_RDLCK) < 0 || fcntl(leased, F_SETOWN, 0) < 0) {
        return -errno;
    }
    return take_fd(&leased);
}

bool halite_lease_is_broken(int leased_fd)
{
    return fcntl(leased_fd, F_GETLEASE) != F_RDLCK;
}

uint64_t halite_lease_grace_us(void)
{
    AUTO_CLOSE int fd = open("/proc/sys/fs/lease-break-time", O_RDONLY | O_CLOEXEC);
    char text[16] = { 0 };
    long seconds = DEFAULT_GRACE_S;

    if (fd >= 0 && read(fd, text, sizeof(text) - 1) > 0) {
        seconds = strtol(text, NULL, 10);
    }
    /* 0 means for ever. */
    return seconds > 0 ? (uint64_t)seconds * 1000000 : UINT64_MAX;
}
