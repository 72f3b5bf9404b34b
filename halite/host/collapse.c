/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/collapse.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>

#include "halite/base/util.h"
#include "halite/host/pagemap.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

#define COLLAPSE_ATTEMPTS 3
#define COLLAPSE_PACE_US UINT64_C(10000) /* For each huge page: 200 MiB/s. */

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

    if (!halite_pagemap_read(pagemap, host, HALITE_HUGE_PAGES, entries)) {
        return false;
    }
    for (size_t i = 0; i < HALITE_HUGE_PAGES; i++) {
        any |= entries[i];
    }
    return (any & HALITE_PAGEMAP_EXCLUSIVE) && !(any & HALITE_PAGEMAP_SWAPPED);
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
    AUTO_CLOSE int pagemap = huge_pages_allowed() ? halite_pagemap_open() : -1;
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
