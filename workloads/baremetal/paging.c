/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Fragmented page tables.
 *
 * The filled memory is made of 2 MiB chunks spread evenly over all RAM, so that it reaches
 * above 4 GiB and into every NUMA node. Each vCPU owns a run of those chunks, in which
 * neighbouring virtual pages lie `stride` frames apart. Only the program and its tables are
 * identity-mapped: the filled pages have no other mapping that a page-table walk could find.
 */
#include "guest.h"

#define MAX_RANGES 32
#define REGION_SHIFT 39 /* a region has one entry of the root to itself */

struct map_entry {
    uint32_t size;
    uint64_t address, bytes;
    uint32_t type;
} __attribute__((packed));

static struct {
    uint64_t first, count;
} ranges[MAX_RANGES];
static uint64_t free_chunks, used_chunks;

/* Pages that one vCPU needs for its page tables and generation counts. */
static uint64_t table_pages(void)
{
    uint64_t chunks = config.pages / CHUNK_PAGES;

    return 1 + (chunks / PAGE_WORDS + 1) + chunks + (chunks / 2 + 1);
}

static void find_free_chunks(const uint8_t *memory_map, size_t map_bytes, uint64_t lowest)
{
    size_t count = 0;

    for (size_t at = 0; at < map_bytes && count < MAX_RANGES;) {
        const struct map_entry *entry = (const void *)(memory_map + at);
        uint64_t first = (entry->address + CHUNK_BYTES - 1) / CHUNK_BYTES;
        uint64_t end = (entry->address + entry->bytes) / CHUNK_BYTES;

        first = first < lowest ? lowest : first;
        if (entry->type == 1 && first < end) {
            ranges[count].first = first;
            ranges[count++].count = end - first;
            free_chunks += end - first;
        }
        at += entry->size + sizeof(entry->size);
    }
}

void paging_plan(const uint8_t *memory_map, size_t map_bytes)
{
    uint64_t low_chunks = 2 + config.cpus * table_pages() / CHUNK_PAGES;

    find_free_chunks(memory_map, map_bytes, low_chunks);
    used_chunks = config.cpus * config.pages / CHUNK_PAGES;
    if (used_chunks > free_chunks || low_chunks > PAGE_WORDS) {
        console_die("BAD configuration: fill=% does not fit in the % MiB that are free\n",
                    VALUES(used_chunks * 2, free_chunks * 2));
    }
    for (uint64_t chunk = 1; chunk < low_chunks; chunk++) {
        low_directory[chunk] = chunk * CHUNK_BYTES | PTE_USER | PTE_DIRTY | PTE_LARGE;
    }
    for (uint64_t cpu = 1; cpu < config.cpus; cpu++) {
        roots[cpu][0] = config.shared ? 0 : roots[0][0];
        roots[cpu][PAGE_WORDS / 2] = config.shared ? 0 : roots[0][PAGE_WORDS / 2];
        cpu_roots[cpu] = roots[config.shared ? 0 : cpu];
    }
}

uint64_t paging_chunk_address(uint64_t chunk)
{
    uint64_t skip = (chunk + 1) * free_chunks / used_chunks - 1;
    size_t range = 0;

    while (skip >= ranges[range].count) {
        skip -= ranges[range++].count;
    }
    return (ranges[range].first + skip) * CHUNK_BYTES;
}

static uint64_t frame_address(uint64_t cpu, uint64_t index)
{
    uint64_t rows = config.pages / config.stride;
    uint64_t slot = cpu * config.pages + index % rows * config.stride + index / rows;

    return paging_chunk_address(slot / CHUNK_PAGES) + slot % CHUNK_PAGES * PAGE_BYTES;
}

/* Fills whole tables at `table` with entries for `count` consecutive pages from `target`. */
static void point_at(uint64_t *table, const uint64_t *target, uint64_t count)
{
    for (uint64_t i = 0; i < (count + PAGE_WORDS - 1) / PAGE_WORDS * PAGE_WORDS; i++) {
        table[i] = i < count ? (uint64_t)(target + i * PAGE_WORDS) | PTE_USER : 0;
    }
}

void paging_map(struct region *region)
{
    uint64_t cpu = region->cpu;
    uint64_t tables = config.pages / PAGE_WORDS;
    uint64_t directories = (tables + PAGE_WORDS - 1) / PAGE_WORDS;
    uint64_t *pointers = at_address(CHUNK_BYTES + cpu * table_pages() * PAGE_BYTES);
    uint64_t *directory = pointers + PAGE_WORDS;
    uint64_t *entries = directory + directories * PAGE_WORDS;
    uint64_t slot = config.shared ? 1 + cpu : 1;

    for (uint64_t index = 0; index < config.pages; index++) {
        entries[index] = frame_address(cpu, index) | PTE_USER | PTE_DIRTY;
    }
    point_at(directory, entries, tables);
    point_at(pointers, directory, directories);
    /* Linked last: under shadow paging, each write to a live table is a trap. */
    __atomic_store_n(&cpu_roots[cpu][slot], (uint64_t)pointers | PTE_USER, __ATOMIC_SEQ_CST);
    region->base = at_address(slot << REGION_SHIFT);
    region->generations = (uint32_t *)(entries + config.pages);
}
