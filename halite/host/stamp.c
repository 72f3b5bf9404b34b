/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/stamp.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/fs.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "halite/base/io.h"
#include "halite/base/util.h"

/* Fields of a block device's "stat" in sysfs. */
enum {
    SECTORS_WRITTEN = 6,
    SECTORS_DISCARDED = 13
};

static uint64_t sectors_changed(char *statistics)
{
    uint64_t sectors = 0;

    for (int field = 0; field <= SECTORS_DISCARDED; field++) {
        uint64_t value = strtoull(statistics, &statistics, 10);

        sectors += field == SECTORS_WRITTEN || field == SECTORS_DISCARDED ? value : 0;
    }
    return sectors;
}

static void stamp_device(const char *path, dev_t number, struct halite_stamp *stamp)
{
    char name[64], boot[sizeof("01234567-89ab-cdef-0123-456789abcdef")], statistics[512];
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    uint64_t sequence;

    snprintf(name, sizeof(name), "/sys/dev/block/%u:%u/stat", major(number), minor(number));
    /* Writes are counted only once they leave the page cache. */
    if (fd < 0 || fdatasync(fd) < 0 || ioctl(fd, BLKGETDISKSEQ, &sequence) < 0 ||
        !halite_read_text("/proc/sys/kernel/random/boot_id", boot, sizeof(boot)) ||
        !halite_read_text(name, statistics, sizeof(statistics))) {
        *stamp = (struct halite_stamp){ HALITE_STAMP_DEVICE ":unknown:" };
        return;
    }
    snprintf(stamp->text, sizeof(stamp->text), HALITE_STAMP_DEVICE ":%s/%" PRIu64 ":%" PRIu64, boot,
             sequence, sectors_changed(statistics));
}

bool halite_stamp_take(const char *path, struct halite_stamp *stamp)
{
    struct stat status;

    if (stat(path, &status) < 0) {
        return false;
    }
    if (S_ISBLK(status.st_mode)) {
        stamp_device(path, status.st_rdev, stamp);
    } else {
        snprintf(stamp->text, sizeof(stamp->text), "%jd:%jd.%09ld", (intmax_t)status.st_size,
                 (intmax_t)status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
    }
    return true;
}

bool halite_stamp_is_telling(const char *stamp)
{
    return !*stamp || stamp[strlen(stamp) - 1] != ':';
}

bool halite_stamp_is_rounded(const char *then, const char *now)
{
    size_t whole = strcspn(now, ".");

    return strcmp(now + whole, ".000000000") == 0 && strncmp(then, now, whole + 1) == 0;
}

bool halite_stamp_holds(const char *path, const char *stamp)
{
    struct halite_stamp now;

    return halite_stamp_take(path, &now) && halite_stamp_is_telling(now.text) &&
           (strcmp(stamp, now.text) == 0 || halite_stamp_is_rounded(stamp, now.text));
}
