/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/populated.h"

#include <errno.h>
#include <string.h>

#include "halite/base/util.h"
#include "halite/host/memfile.h"
#include "halite/host/pagemap.h"

#define PAGEMAP_BATCH 4096u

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
        bool known = halite_pagemap_read(pagemap, host + done * HALITE_PAGE_BYTES, count, entries);

        for (uint32_t i = 0; i < count; i++) {
            if (!known || entries[i] & (HALITE_PAGEMAP_PRESENT | HALITE_PAGEMAP_SWAPPED)) {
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
    AUTO_CLOSE int pagemap = halite_pagemap_open();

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

bool halite_ram_zero(const struct halite_ram *ram, struct halite_error *err)
{
    AUTO_FREE uint64_t *populated = halite_bitmap_new(ram->machine->page_count, err);

    if (!populated) {
        return false;
    }
    for (size_t i = 0; i < ram->machine->block_count; i++) {
        size_t bytes = ram->machine->blocks[i].page_count * HALITE_PAGE_BYTES;

        if (ram->mappings[i].hugetlb &&
            !halite_memfile_take_from_pool(ram->mappings[i].host, bytes, err)) {
            return false;
        }
    }
    halite_ram_find_populated(ram, populated);
    for (uint32_t page = 0; page < ram->machine->page_count; page++) {
        if (bit_test(populated, page) && !halite_page_is_zero(halite_ram_address(ram, page))) {
            memset(halite_ram_address(ram, page), 0, HALITE_PAGE_BYTES);
        }
    }
    return true;
}
