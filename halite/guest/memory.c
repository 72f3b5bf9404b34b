/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/guest/memory.h"

#include <string.h>

#include "halite/base/threads.h"
#include "halite/base/util.h"

#define SLICE_PAGES 4096u

bool halite_memory_populated(const struct halite_memory *memory, uint32_t page)
{
    if (memory->populated_set) {
        return halite_page_set_has(memory->populated_set, page);
    }
    return !memory->populated || bit_test(memory->populated, page);
}

static uint32_t next_candidate(const struct halite_memory *memory, uint32_t page)
{
    return memory->populated_set ? halite_page_set_next(memory->populated_set, page) : page;
}

struct halite_page_set *halite_memory_survey(const struct halite_memory *memory,
                                             const struct halite_machine *machine,
                                             struct halite_error *err)
{
    AUTO(halite_page_set) *set = halite_page_set_new(machine->page_count, err);

    if (!set) {
        return NULL;
    }
    for (size_t i = 0; i < machine->block_count; i++) {
        uint32_t first = machine->blocks[i].first_page, end = first + machine->blocks[i].page_count;

        for (uint32_t page = next_candidate(memory, first); page < end;
             page = next_candidate(memory, page + 1)) {
            if (halite_memory_populated(memory, page) && !halite_page_set_add(set, page, err)) {
                return NULL;
            }
        }
    }
    halite_page_set_seal(set);
    return TAKE(set);
}

struct scan {
    const struct halite_page_set *pages;
    halite_page_fn *visit;
    void *opaque;
};

static bool scan_slice(void *opaque, uint64_t slice, struct halite_error *err)
{
    const struct scan *scan = opaque;
    uint32_t rank = (uint32_t)slice * SLICE_PAGES, end = rank + SLICE_PAGES;
    uint8_t scratch[HALITE_PAGE_BYTES];

    for (uint32_t page = halite_page_set_at(scan->pages, rank);
         rank < end && page != HALITE_NO_PAGE;
         rank++, page = halite_page_set_next(scan->pages, page + 1)) {
        if (!scan->visit(scan->opaque, page, rank, scratch, err)) {
            return false;
        }
    }
    return true;
}

bool halite_memory_scan(const struct halite_page_set *pages, halite_page_fn *visit, void *opaque,
                        struct halite_error *err)
{
    return halite_threads_for_each("halite-hash", halite_threads_default_count(),
                                   DIV_UP(halite_page_set_count(pages), SLICE_PAGES), scan_slice,
                                   &(struct scan){ pages, visit, opaque }, err);
}

bool halite_page_is_zero(const uint8_t *bytes)
{
    static const uint8_t zeros[HALITE_PAGE_BYTES];

    return memcmp(bytes, zeros, HALITE_PAGE_BYTES) == 0;
}
