/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/meminfo.h"

#include <stdlib.h>
#include <string.h>

#include "halite/base/io.h"

#define FIELD "MemAvailable:"

uint64_t halite_meminfo_available_bytes(void)
{
    char text[256]; /* It is the third line. */
    const char *field =
        halite_read_text("/proc/meminfo", text, sizeof(text)) ? strstr(text, FIELD) : NULL;

    return field ? strtoull(field + strlen(FIELD), NULL, 10) * 1024 : UINT64_MAX;
}
