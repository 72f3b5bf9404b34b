/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/common/share.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "halite/base/util.h"

#define SHARES_BYTES sizeof(struct halite_disk_shares)

int halite_disk_shares_create(struct halite_error *err)
{
    AUTO_CLOSE int fd = memfd_create("halite-disks", MFD_CLOEXEC | MFD_ALLOW_SEALING);

    if (fd < 0 || ftruncate(fd, SHARES_BYTES) < 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0) {
        return halite_fail_errno_fd(err, errno, "cannot make the page that workers share");
    }
    return take_fd(&fd);
}

struct halite_disk_shares *halite_disk_shares_map(int fd)
{
    int seals = fcntl(fd, F_GET_SEALS);
    struct stat status;

    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &status) < 0 ||
        status.st_size != SHARES_BYTES) {
        return NULL;
    }
    void *shares = mmap(NULL, SHARES_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    return shares == MAP_FAILED ? NULL : shares;
}

void halite_disk_shares_free(struct halite_disk_shares *shares)
{
    if (shares) {
        munmap(shares, SHARES_BYTES);
    }
}

struct halite_disk_share *halite_disk_share_of(struct halite_disk_shares *shares, int fd)
{
    struct statx status;

    /* Asking for nothing, since a file's server may not answer. */
    if (!shares || statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, 0, &status) < 0) {
        return NULL;
    }
    return &shares->disks[makedev(status.stx_dev_major, status.stx_dev_minor) %
                          ARRAY_COUNT(shares->disks)];
}
