/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Guest pages that lie in a file. */
#ifndef HALITE_PAGE_STORE_H
#define HALITE_PAGE_STORE_H

#include "halite/guest/memory.h"

enum halite_page_layout {
    HALITE_PAGES_SCATTERED, /* Anywhere, which takes 8 bytes of memory for each one held. */
    HALITE_PAGES_BY_NUMBER, /* Each at its number times its size. */
};

/* Duplicates the fd. All pages start as zero. */
struct halite_page_store;
struct halite_page_store *halite_page_store_new(int fd, uint32_t page_count,
                                                enum halite_page_layout layout,
                                                struct halite_error *err);
void halite_page_store_free(struct halite_page_store *store);

#define HALITE_PAGE_IS_ZERO UINT64_MAX

/* Says where a page is, in place of anything said before. For any thread. */
bool halite_page_store_set(struct halite_page_store *store, uint32_t page, uint64_t offset,
                           struct halite_error *err);

/* Ends that. The memory can be read only afterwards, and has a `populated_set`. */
bool halite_page_store_seal(struct halite_page_store *store, struct halite_error *err);
const struct halite_memory *halite_page_store_memory(const struct halite_page_store *store);

#endif
