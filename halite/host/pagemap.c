/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/pagemap.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>

#include "halite/base/io.h"
#include "halite/base/util.h"

/* Newer than the oldest headers that we build with. */
#ifndef PAGEMAP_SCAN
struct page_region {
    __u64 start, end, categories;
};
struct pm_scan_arg {
    __u64 size, flags, start, end, walk_end, vec, vec_len, max_pages;
    __u64 category_inverted, category_mask, category_anyof_mask, return_mask;
};
#define PAGEMAP_SCAN _IOWR('f', 16, struct pm_scan_arg)
#define PAGE_IS_PRESENT (1 << 3)
#define PAGE_IS_PFNZERO (1 << 5)
#define PAGE_IS_HUGE (1 << 6)
#endif

int halite_pagemap_open(void)
{
    return open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
}

bool halite_pagemap_read(int pagemap, const uint8_t *host, uint32_t count, uint64_t *entries)
{
    return halite_read_at(pagemap, entries, count * sizeof(*entries),
                          (uintptr_t)host / HALITE_PAGE_BYTES * sizeof(*entries), IGNORE_ERROR);
}

bool halite_pagemap_read_frame(int pagemap, const uint8_t *frame, struct halite_frame_pages *pages)
{
    uint64_t entries[HALITE_HUGE_PAGES], any = 0;

    if (!halite_pagemap_read(pagemap, frame, HALITE_HUGE_PAGES, entries)) {
        return false;
    }
    *pages = (struct halite_frame_pages){ 0 };
    for (size_t i = 0; i < HALITE_HUGE_PAGES; i++) {
        if (entries[i] & (HALITE_PAGEMAP_PRESENT | HALITE_PAGEMAP_SWAPPED)) {
            bit_set(pages->bits, i);
            pages->count++;
        }
        any |= entries[i];
    }
    pages->any_swapped = any & HALITE_PAGEMAP_SWAPPED;
    pages->any_exclusive = any & HALITE_PAGEMAP_EXCLUSIVE;
    return true;
}

bool halite_pagemap_is_huge(int pagemap, const uint8_t *frame)
{
    struct page_region region;
    struct pm_scan_arg scan = {
        .size = sizeof(scan),
        .start = (uintptr_t)frame,
        .end = (uintptr_t)frame + HALITE_PAGE_BYTES,
        .vec = (uintptr_t)&region,
        .vec_len = 1,
        .category_inverted = PAGE_IS_PFNZERO,
        .category_mask = PAGE_IS_PRESENT | PAGE_IS_HUGE | PAGE_IS_PFNZERO,
        .return_mask = PAGE_IS_HUGE,
    };

    return ioctl(pagemap, PAGEMAP_SCAN, &scan) == 1;
}
