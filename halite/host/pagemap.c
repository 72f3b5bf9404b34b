/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/pagemap.h"

#include <fcntl.h>

#include "halite/base/io.h"
#include "halite/guest/machine.h"

int halite_pagemap_open(void)
{
    return open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
}

bool halite_pagemap_read(int pagemap, const uint8_t *host, uint32_t count, uint64_t *entries)
{
    struct halite_error ignored;

    return halite_read_at(pagemap, entries, count * sizeof(*entries),
                          (uintptr_t)host / HALITE_PAGE_BYTES * sizeof(*entries), &ignored);
}
