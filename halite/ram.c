/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ram.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>

#include "halite/io.h"
#include "halite/util.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

#define PAGEMAP_PRESENT (UINT64_C(1) << 63)
#define PAGEMAP_SWAPPED (UINT64_C(1) << 62)
#define PAGEMAP_EXCLUSIVE (UINT64_C(1) << 56)
#define PAGEMAP_BATCH 4096u
#define COLLAPSE_ATTEMPTS 3
#define COLLAPSE_PACE_US UINT64_C(10000) /* For each huge page: 200 MiB/s. */

uint8_t *halite_ram_address(const struct halite_ram *ram, uint32_t page)
{
    const struct halite_ram_block *block = halite_machine_block_of(ram->machine, page);

    return ram->mappings[block - ram->machine->blocks].host +
           (page - block->first_page) * HALITE_PAGE_BYTES;
}

uint64_t *halite_ram_addresses(const struct halite_ram *ram, struct halite_error *err)
{
    uint64_t *addresses = halite_alloc(ram->machine->block_count, sizeof(*addresses), err);

    for (size_t i = 0; addresses && i < ram->machine->block_count; i++) {
        addresses[i] = (uintptr_t)ram->mappings[i].host;
    }
    return addresses;
}

static int open_pagemap(void)
{
    return open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
}

static bool read_pagemap(int pagemap, const uint8_t *host, uint32_t count, uint64_t *entries)
{
    struct halite_error ignored;

    return halite_read_at(pagemap, entries, count * sizeof(*entries),
                          (uintptr_t)host / HALITE_PAGE_BYTES * sizeof(*entries), &ignored);
}

static void mark(uint64_t *populated, uint64_t first, uint64_t end)
{
    for (uint64_t page = first; page < end; page++) {
        bit_set(populated, page);
    }
}

static void mark_anonymous(int pagemap, const struct halite_ram_block *block, const uint8_t *host,
                           uint64_t *populated)
{
    uint64_t entries[PAGEMAP_BATCH];

    for (uint32_t done = 0, count; done < block->page_count; done += count) {
        count = MIN(block->page_count - done, PAGEMAP_BATCH);
        bool known = read_pagemap(pagemap, host + done * HALITE_PAGE_BYTES, count, entries);

        for (uint32_t i = 0; i < count; i++) {
            if (!known || entries[i] & (PAGEMAP_PRESENT | PAGEMAP_SWAPPED)) {
                bit_set(populated, block->first_page + done + i);
            }
        }
    }
}

/* Reading a hole in shared memory would allocate it. */
static void mark_shared(const struct halite_ram_block *block, const struct halite_mapping *mapping,
                        uint64_t *populated)
{
    uint64_t start = mapping->shared_offset, end = start + block->page_count * HALITE_PAGE_BYTES;

    for (uint64_t at = start; at < end;) {
        off_t data = lseek(mapping->shared_fd, (off_t)at, SEEK_DATA);

        if (data < 0 && errno == ENXIO && lseek(mapping->shared_fd, 0, SEEK_END) >= (off_t)end) {
            break;
        }
        off_t hole = data < (off_t)at ? -1 : lseek(mapping->shared_fd, data, SEEK_HOLE);
        uint64_t from = hole > data ? (uint64_t)data : at;

        at = hole > data ? MIN((uint64_t)hole, end) : end;
        mark(populated, block->first_page + (from - start) / HALITE_PAGE_BYTES,
             block->first_page + DIV_UP(at - start, HALITE_PAGE_BYTES));
    }
}

void halite_ram_find_populated(const struct halite_ram *ram, uint64_t *populated)
{
    AUTO_CLOSE int pagemap = open_pagemap();

    for (size_t i = 0; i < ram->machine->block_count; i++) {
        const struct halite_ram_block *block = &ram->machine->blocks[i];
        const struct halite_mapping *mapping = &ram->mappings[i];

        if (mapping->anonymous) {
            mark_anonymous(pagemap, block, mapping->host, populated);
        } else if (mapping->shared_fd >= 0) {
            mark_shared(block, mapping, populated);
        } else {
            mark(populated, block->first_page, (uint64_t)block->first_page + block->page_count);
        }
    }
}

static bool put_pages(void *opaque, uint32_t first_page, uint32_t count, const uint8_t *bytes,
                      struct halite_error *err)
{
    (void)err;
    memcpy(halite_ram_address(opaque, first_page), bytes, count * HALITE_PAGE_BYTES);
    return true;
}

struct halite_page_sink halite_ram_sink(const struct halite_ram *ram)
{
    return (struct halite_page_sink){ .put = put_pages, .opaque = (void *)ram };
}

bool halite_ram_zero(const struct halite_ram *ram, struct halite_error *err)
{
    AUTO_FREE uint64_t *populated = halite_bitmap_new(ram->machine->page_count, err);

    if (!populated) {
        return false;
    }
    halite_ram_find_populated(ram, populated);
    for (uint32_t page = 0; page < ram->machine->page_count; page++) {
        if (bit_test(populated, page) && !halite_page_is_zero(halite_ram_address(ram, page))) {
            memset(halite_ram_address(ram, page), 0, HALITE_PAGE_BYTES);
        }
    }
    return true;
}

/* MADV_COLLAPSE ignores the administrator's setting, and we should not. */
static bool huge_pages_allowed(void)
{
    AUTO_CLOSE int fd = open("/sys/kernel/mm/transparent_hugepage/enabled", O_RDONLY | O_CLOEXEC);
    char text[64] = { 0 };

    return fd >= 0 && read(fd, text, sizeof(text) - 1) > 0 && !strstr(text, "[never]");
}

/* Not if that would allocate for a guest that has only zero pages there, or undo swapping. */
static bool worth_collapsing(int pagemap, const uint8_t *host)
{
    uint64_t entries[HALITE_HUGE_PAGES], any = 0;

    if (!read_pagemap(pagemap, host, HALITE_HUGE_PAGES, entries)) {
        return false;
    }
    for (size_t i = 0; i < HALITE_HUGE_PAGES; i++) {
        any |= entries[i];
    }
    return (any & PAGEMAP_EXCLUSIVE) && !(any & PAGEMAP_SWAPPED);
}

static void collapse(uint8_t *host)
{
    /* A page that the guest is faulting in, or that is under I/O, makes it fail for a moment. */
    for (int i = 0; i < COLLAPSE_ATTEMPTS; i++) {
        if (madvise(host, HALITE_HUGE_BYTES, MADV_COLLAPSE) == 0 || errno != EAGAIN) {
            break;
        }
    }
}

struct collapser {
    const struct halite_ram *ram;
    const uint64_t *spared;
    const atomic_bool *stop;
    int pagemap;
    atomic_uint next_chunk, collapsed_count; /* They hand out work, and publish nothing. */
};

/* Returns whether there was a chunk left. */
static bool collapse_next(struct collapser *self)
{
    uint32_t chunk = self->next_chunk++;
    uint64_t page = (uint64_t)chunk * HALITE_HUGE_PAGES;

    if (*self->stop || page >= self->ram->machine->page_count) {
        return false;
    }
    const struct halite_ram_block *block = halite_machine_block_of(self->ram->machine, page);
    uint8_t *host = halite_ram_address(self->ram, page);

    if (self->ram->mappings[block - self->ram->machine->blocks].anonymous &&
        page + HALITE_HUGE_PAGES <= block->first_page + block->page_count &&
        !(self->spared && bit_test(self->spared, chunk)) && worth_collapsing(self->pagemap, host)) {
        collapse(host);
        self->collapsed_count++;
    }
    return true;
}

static void *collapse_when_idle(void *opaque)
{
    struct collapser *self = opaque;

    halite_thread_demote();
    while (collapse_next(self)) {
    }
    return NULL;
}

/* Copying all RAM again is dear, so it takes idle time; this thread only keeps up a minimum pace.
 */
void halite_ram_collapse(const struct halite_ram *ram, const uint64_t *spared,
                         const atomic_bool *stop)
{
    AUTO_CLOSE int pagemap = huge_pages_allowed() ? open_pagemap() : -1;
    struct collapser self = { .ram = ram, .spared = spared, .stop = stop, .pagemap = pagemap };
    uint64_t started_us = halite_now_us();
    struct halite_error ignored;
    pthread_t helper;

    if (pagemap < 0) {
        return;
    }
    bool has_helper =
        halite_thread_start(&helper, "halite-collapse", collapse_when_idle, &self, &ignored);

    while (!*stop && self.next_chunk < DIV_UP(ram->machine->page_count, HALITE_HUGE_PAGES)) {
        if (self.collapsed_count * COLLAPSE_PACE_US < halite_now_us() - started_us) {
            collapse_next(&self);
        } else {
            usleep(COLLAPSE_PACE_US);
        }
    }
    if (has_helper) {
        pthread_join(helper, NULL);
    }
}
