/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/convert/spool.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>

#include "halite/base/util.h"

/* Not /tmp, which is often kept in memory. */
static const char *directory(void)
{
    const char *path = secure_getenv("TMPDIR");

    return path && *path ? path : "/var/tmp";
}

static bool fail_spool(int os_errno, struct halite_error *err)
{
    return halite_fail_errno(err, os_errno,
                             "cannot write a temporary file in %s (TMPDIR names another directory)",
                             directory());
}

int halite_spool_new(struct halite_error *err)
{
    int fd = open(directory(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);

    if (fd < 0) {
        char path[PATH_MAX];

        snprintf(path, sizeof(path), "%s/halite-XXXXXX", directory());
        fd = mkostemp(path, O_CLOEXEC);
        if (fd < 0) {
            fail_spool(errno, err);
            return -1;
        }
        unlink(path);
    }
    return fd;
}

bool halite_spool_write(int fd, const void *bytes, size_t length, uint64_t offset,
                        struct halite_error *err)
{
    return halite_write_at(fd, bytes, length, offset, err) || fail_spool(err->os_errno, err);
}

bool halite_spool_resize(int fd, uint64_t length, struct halite_error *err)
{
    return ftruncate(fd, (off_t)length) == 0 || fail_spool(errno, err);
}
