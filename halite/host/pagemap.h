/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What the kernel says of this process's pages, without touching them. */
#ifndef HALITE_PAGEMAP_H
#define HALITE_PAGEMAP_H

#include <stdbool.h>
#include <stdint.h>

#include "halite/guest/machine.h"

#define HALITE_PAGEMAP_PRESENT (UINT64_C(1) << 63)
#define HALITE_PAGEMAP_SWAPPED (UINT64_C(1) << 62)
#define HALITE_PAGEMAP_EXCLUSIVE (UINT64_C(1) << 56)

/* Returns an fd, or -1. */
int halite_pagemap_open(void);

/* One entry for each of `count` pages from `host`. */
bool halite_pagemap_read(int pagemap, const uint8_t *host, uint32_t count, uint64_t *entries);

/* Which pages of an aligned 2 MiB are not missing. */
struct halite_frame_pages {
    uint64_t bits[HALITE_HUGE_PAGES / 64];
    uint32_t count;
    bool any_swapped, any_exclusive;
};

bool halite_pagemap_read_frame(int pagemap, const uint8_t *frame, struct halite_frame_pages *pages);

/* Whether the frame is one huge page, and not the zero page. Always false before Linux 6.7. */
bool halite_pagemap_is_huge(int pagemap, const uint8_t *frame);

#endif
