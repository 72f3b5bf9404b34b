/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/lease.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "halite/base/io.h"
#include "halite/base/util.h"

#define USUAL_BREAK_S 45

/* NFS 4 and SMB give a lease only while the server has delegated the file. */
static const struct shared_fs {
    const char *name;
    uint32_t magic;
    bool needs_delegation;
} shared[] = {
    { "NFS", 0x00006969, true },     { "SMB", 0xff534d42, true },    { "SMB", 0xfe534d42, true },
    { "CephFS", 0x00c36400, false }, { "FUSE", 0x65735546, false },  { "9p", 0x01021997, false },
    { "GFS2", 0x01161970, false },   { "OCFS2", 0x7461636f, false },
};

static const struct shared_fs *shared_fs_of(int fd)
{
    struct statfs status;

    if (fstatfs(fd, &status) < 0) {
        return NULL;
    }
    for (size_t i = 0; i < ARRAY_COUNT(shared); i++) {
        if (shared[i].magic == (uint32_t)status.f_type) {
            return &shared[i];
        }
    }
    return NULL;
}

const char *halite_shared_fs_name(int fd)
{
    const struct shared_fs *fs = shared_fs_of(fd);

    return fs ? fs->name : NULL;
}

bool halite_lease_is_withheld(int fd, int os_errno)
{
    const struct shared_fs *fs = shared_fs_of(fd);

    return fs && (fs->needs_delegation || (os_errno && os_errno != EAGAIN));
}

bool halite_lease_suits(int fd)
{
    int flags = fcntl(fd, F_GETFL);
    struct stat status;

    /* Files of /proc and /sys, which take no space, tell a privileged opener more. */
    return flags >= 0 && !(flags & O_PATH) &&
           ((flags & O_ACCMODE) == O_RDONLY || (flags & O_ACCMODE) == O_RDWR) &&
           fstat(fd, &status) == 0 && S_ISREG(status.st_mode) &&
           (status.st_blocks || shared_fs_of(fd));
}

int halite_lease_set(int fd, int type)
{
    /* The lease is polled, so its signal is made one that is ignored, and then sent to nobody. */
    return fcntl(fd, F_SETSIG, SIGURG) < 0 || fcntl(fd, F_SETLEASE, type) < 0 ||
                   fcntl(fd, F_SETOWN, 0) < 0
               ? -errno
               : 0;
}

int halite_lease_take(int fd)
{
    char path[32];

    if (!halite_lease_suits(fd)) {
        return -EINVAL;
    }
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    AUTO_CLOSE int leased = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);

    if (leased < 0 || fcntl(leased, F_SETFL, 0) < 0) {
        return -errno;
    }
    int status = halite_lease_set(leased, F_RDLCK);

    return status < 0 ? status : take_fd(&leased);
}

uint64_t halite_lease_break_us(void)
{
    char text[16];
    bool is_known = halite_read_text("/proc/sys/fs/lease-break-time", text, sizeof(text));
    long seconds = is_known ? strtol(text, NULL, 10) : USUAL_BREAK_S;

    /* Otherwise an opener waits for ever. */
    return (seconds > 0 ? (uint64_t)seconds : UINT32_MAX) * 1000000;
}

bool halite_lease_is_broken(int leased_fd)
{
    return fcntl(leased_fd, F_GETLEASE) != F_RDLCK;
}
