/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The contents of guest memory, as a save sees them. Its functions are called from any thread. */
#ifndef HALITE_MEMORY_H
#define HALITE_MEMORY_H

#include "halite/guest/page-set.h"

struct halite_memory {
    /*
     * Returns the bytes of a page of some RAM block: either in place or, after filling it, in
     * `scratch` (HALITE_PAGE_BYTES, not necessarily aligned). NULL on failure.
     */
    const uint8_t *(*page)(void *opaque, uint32_t page, uint8_t *scratch, struct halite_error *err);

    /* Optional: says that these pages will not be read again. Until then they stay the same. */
    void (*release)(void *opaque, const uint32_t *pages, size_t count);

    /* Optional: a bit for each page. A page whose bit is clear is zero and is never read. */
    const uint64_t *populated;
    /* Or else the same as a sealed set, where the size of RAM is only what a file says. */
    const struct halite_page_set *populated_set;

    void *opaque;

    /* Optional: called once all is read, before the trailer is written. Fails if the memory
     * changed. */
    bool (*confirm)(void *opaque, struct halite_error *err);
};

bool halite_memory_populated(const struct halite_memory *memory, uint32_t page);
/* Returns the populated pages of the machine's RAM blocks, sealed. The caller frees them. */
struct halite_page_set *halite_memory_survey(const struct halite_memory *memory,
                                             const struct halite_machine *machine,
                                             struct halite_error *err);

/*
 * Visits each page of a sealed set, on all processors. The ranks that share a word of a bitmap go
 * to one thread. `scratch` is for the memory's `page`.
 */
typedef bool halite_page_fn(void *opaque, uint32_t page, uint32_t rank, uint8_t *scratch,
                            struct halite_error *err);
bool halite_memory_scan(const struct halite_page_set *pages, halite_page_fn *visit, void *opaque,
                        struct halite_error *err);

bool halite_page_is_zero(const uint8_t *bytes);

#endif
