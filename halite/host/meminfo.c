/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/meminfo.h"

#include <fcntl.h>
#include <string.h>

#include "halite/base/util.h"

#define FIELD "MemAvailable:"

uint64_t halite_meminfo_available_bytes(void)
{
    AUTO_CLOSE int fd = open("/proc/meminfo", O_RDONLY | O_CLOEXEC);
    char text[256] = ""; /* It is the third line. */
    const char *field =
        fd >= 0 && read(fd, text, sizeof(text) - 1) > 0 ? strstr(text, FIELD) : NULL;

    return field ? strtoull(field + strlen(FIELD), NULL, 10) * 1024 : UINT64_MAX;
}
