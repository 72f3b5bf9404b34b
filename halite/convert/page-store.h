/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Guest pages that lie in a file. */
#ifndef HALITE_PAGE_STORE_H
#define HALITE_PAGE_STORE_H

#include "halite/guest/memory.h"

enum halite_page_layout {
    HALITE_PAGES_SCATTERED, /* Anywhere, which takes 8 bytes of memory for each page. */
    HALITE_PAGES_BY_NUMBER, /* Each at its number times its size. */
};

/* Duplicates the fd. All pages start as zero. */
struct halite_page_store;
struct halite_page_store *halite_page_store_new(int fd, uint32_t page_count,
                                                enum halite_page_layout layout,
                                                struct halite_error *err);
void halite_page_store_free(struct halite_page_store *store);

#define HALITE_PAGE_IS_ZERO UINT64_MAX

/* Says where a page is. Threads may do so at once for different pages, until reading starts. */
void halite_page_store_set(struct halite_page_store *store, uint32_t page, uint64_t offset);

const struct halite_memory *halite_page_store_memory(const struct halite_page_store *store);

#endif
