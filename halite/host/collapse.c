/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/collapse.h"

#include <errno.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "halite/base/util.h"
#include "halite/host/huge.h"
#include "halite/host/idle-time.h"
#include "halite/host/pagemap.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

#define COLLAPSE_ATTEMPTS 3
#define COLLAPSE_RETRY_US 1000
#define COLLAPSE_PAUSE_US 10000

enum debt {
    OWES_PAGES = 1,
    OWES_HUGE_PAGE = 2,
};

struct halite_collapse {
    /* Constant while it runs. */
    struct halite_ram ram;
    uint32_t chunk_count;

    /* Neither of these publishes anything. */
    atomic_uchar *debts; /* By chunk of 2 MiB. */
    atomic_bool stop;
};

static atomic_uchar *debts_of(const struct halite_collapse *collapse, size_t block)
{
    return collapse->debts + collapse->ram.machine->blocks[block].first_page / HALITE_HUGE_PAGES;
}

/* Hot-plug changes the numbers of pages, but not where they are mapped. */
static void inherit(struct halite_collapse *collapse, size_t block,
                    const struct halite_collapse *earlier)
{
    for (size_t old = 0; old < earlier->ram.machine->block_count; old++) {
        uint32_t pages = collapse->ram.machine->blocks[block].page_count;

        if (earlier->ram.mappings[old].host == collapse->ram.mappings[block].host &&
            earlier->ram.machine->blocks[old].page_count == pages) {
            for (uint32_t i = 0; i < DIV_UP(pages, HALITE_HUGE_PAGES); i++) {
                debts_of(collapse, block)[i] = debts_of(earlier, old)[i];
            }
        }
    }
}

struct halite_collapse *halite_collapse_new(const struct halite_ram *ram,
                                            const struct halite_collapse *earlier,
                                            struct halite_error *err)
{
    AUTO(halite_collapse) *collapse = halite_alloc(1, sizeof(*collapse), err);
    uint32_t count = DIV_UP(ram->machine->page_count, HALITE_HUGE_PAGES);

    if (!collapse || !(collapse->debts = halite_alloc(count, sizeof(*collapse->debts), err))) {
        return NULL;
    }
    collapse->ram = *ram;
    collapse->chunk_count = count;
    for (size_t i = 0; earlier && i < ram->machine->block_count; i++) {
        inherit(collapse, i, earlier);
    }
    return TAKE(collapse);
}

void halite_collapse_free(struct halite_collapse *collapse)
{
    if (collapse) {
        free(collapse->debts);
        free(collapse);
    }
}

static const struct halite_mapping *mapping_of(const struct halite_ram *ram, uint32_t chunk)
{
    return halite_ram_mapping(ram, chunk * HALITE_HUGE_PAGES);
}

/* The last chunk of a RAM block may be short. */
static size_t bytes_of(const struct halite_ram *ram, uint32_t chunk)
{
    uint32_t page = chunk * HALITE_HUGE_PAGES;
    const struct halite_ram_block *block = halite_machine_block_of(ram->machine, page);

    return MIN(block->first_page + block->page_count - page, HALITE_HUGE_PAGES) * HALITE_PAGE_BYTES;
}

void halite_collapse_add(struct halite_collapse *collapse, const uint64_t *spared)
{
    for (uint32_t chunk = 0; chunk < collapse->chunk_count; chunk++) {
        if (mapping_of(&collapse->ram, chunk)->anonymous &&
            bytes_of(&collapse->ram, chunk) == HALITE_HUGE_BYTES &&
            !(spared && bit_test(spared, chunk))) {
            collapse->debts[chunk] |= OWES_HUGE_PAGE;
        }
    }
}

void halite_collapse_add_preallocation(struct halite_collapse *collapse)
{
    for (uint32_t chunk = 0; chunk < collapse->chunk_count; chunk++) {
        const struct halite_mapping *mapping = mapping_of(&collapse->ram, chunk);

        if (mapping->preallocated &&
            (mapping->anonymous || (mapping->shared_fd >= 0 && !mapping->hugetlb))) {
            collapse->debts[chunk] |= OWES_PAGES;
        }
    }
}

/* Work that was under way at the stop may have met RAM that was set aside, so it does not count. */
static void settle(struct halite_collapse *collapse, uint32_t chunk, enum debt debt)
{
    if (!collapse->stop) {
        collapse->debts[chunk] &= ~debt;
    }
}

/* At full speed: until it is done, others can take the memory that the guest was promised. */
static bool preallocate(struct halite_collapse *collapse, struct halite_error *err)
{
    for (uint32_t chunk = 0; chunk < collapse->chunk_count && !collapse->stop; chunk++) {
        if (!(collapse->debts[chunk] & OWES_PAGES)) {
            continue;
        }
        if (madvise(halite_ram_address(&collapse->ram, chunk * HALITE_HUGE_PAGES),
                    bytes_of(&collapse->ram, chunk), MADV_POPULATE_WRITE) < 0) {
            return halite_fail_errno(err, errno, "cannot preallocate guest RAM again");
        }
        settle(collapse, chunk, OWES_PAGES);
    }
    return true;
}

/* Not if that would allocate for a guest that has only zero pages there, or undo swapping. */
static bool worth_collapsing(int pagemap, const uint8_t *host)
{
    struct halite_frame_pages pages;

    return !halite_pagemap_is_huge(pagemap, host) &&
           halite_pagemap_read_frame(pagemap, host, &pages) && pages.any_exclusive &&
           !pages.any_swapped;
}

static void make_huge(uint8_t *host)
{
    /* A page that the guest is faulting in, or that is under I/O, makes it fail for a moment. */
    for (int i = 0; i < COLLAPSE_ATTEMPTS; i++) {
        if (madvise(host, HALITE_HUGE_BYTES, MADV_COLLAPSE) == 0 || errno != EAGAIN) {
            break;
        }
        usleep(COLLAPSE_RETRY_US);
    }
}

/* Copying RAM again is dear, so it takes idle time. */
static void collapse_all(struct halite_collapse *collapse, struct halite_cpu_threads vcpus)
{
    /* MADV_COLLAPSE ignores the administrator's setting, and we should not. */
    AUTO_CLOSE int pagemap = halite_huge_pages_are_allowed() ? halite_pagemap_open() : -1;
    struct halite_idle_time idle;

    halite_idle_time_init(&idle, vcpus, halite_thread_cpu_us());
    for (uint32_t chunk = 0; pagemap >= 0 && chunk < collapse->chunk_count && !collapse->stop;) {
        uint8_t *host = halite_ram_address(&collapse->ram, chunk * HALITE_HUGE_PAGES);

        if (!halite_idle_time_cpus(&idle, halite_thread_cpu_us()) &&
            !halite_idle_time_take_step(&idle)) {
            usleep(COLLAPSE_PAUSE_US);
            continue;
        }
        if ((collapse->debts[chunk] & OWES_HUGE_PAGE) && worth_collapsing(pagemap, host)) {
            make_huge(host);
        }
        settle(collapse, chunk++, OWES_HUGE_PAGE);
    }
}

bool halite_collapse_run(struct halite_collapse *collapse, struct halite_cpu_threads vcpus,
                         struct halite_error *err)
{
    bool good = preallocate(collapse, err);

    collapse_all(collapse, vcpus);
    return good;
}

void halite_collapse_stop(struct halite_collapse *collapse)
{
    collapse->stop = true;
}
