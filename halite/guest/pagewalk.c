/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The walk goes through the address spaces that vCPUs are in, then those found by scanning memory
 * for tables that map the same kernel, then the kernel's own mappings, then its heap.
 *
 * Two things bound it. A pass enters each table once, which breaks cycles. And a pass stops when
 * it has spent a budget in proportion to the pages, which covers large pages mapped over and over.
 */
#include "halite/guest/pagewalk.h"

#include "halite/base/bytes.h"
#include "halite/base/util.h"

#define BIT(n) (UINT64_C(1) << (n))

#define CR0_PG BIT(31)
#define CR4_PSE BIT(4)
#define CR4_PAE BIT(5)
#define CR4_LA57 BIT(12)
#define EFER_LMA BIT(10)

#define ENTRY_PRESENT BIT(0)
#define ENTRY_USER BIT(2)
#define ENTRY_LARGE BIT(7)
#define ENTRY_ADDRESS (BIT(52) - BIT(12))

enum {
    PAGE_SHIFT = 12,
    MAX_LEVELS = 5,
    BUDGET_PER_PAGE = 64,   /* Enough for a guest with an eighth of its RAM in page tables. */
    BUDGET_PER_TABLE = 512, /* A guest that has touched little may have little but tables. */
    BUDGET_BASE = 1 << 20,
    HEAP_SAMPLE_BYTES = 1024, /* Reading all of each page finds little more. */
    HEAP_POINTERS = 2,
    LOOK_AHEAD_PAGES = 8,
};

struct paging {
    unsigned levels; /* 2 for 32-bit paging, 3 for PAE, 4 or 5; 0 if paging is off. */
    unsigned entry_bytes;
    unsigned index_bits;
    unsigned root_entries;
    unsigned user_entries; /* Root entries from here on are never user space. */
    unsigned kernel_entry; /* Root entries from here on are alike in every address space. */
    bool has_large_pages;
};

struct root {
    struct paging paging;
    struct halite_space space;
};

/* Consecutive mappings whose virtual and physical addresses differ by the same amount. */
struct linear_run {
    uint64_t offset;
    uint64_t bytes;
};

enum pass {
    PASS_USER,
    PASS_FIND_DIRECT_MAP,
    PASS_KERNEL
};

struct walk {
    const struct halite_machine *machine;
    const struct halite_memory *memory;
    const struct halite_walk_visitor *visitor;
    const struct halite_page_set *pages;
    uint64_t *reported; /* By rank in `pages`, as `entered` is. */

    enum pass pass;
    uint64_t *entered;
    int64_t budget;

    struct root root;
    bool is_announced;
    uint64_t virtual_end; /* Of the previous mapping. */
    struct linear_run run, direct_map;

    /* The root that maps the most of the kernel, and a copy of its table. */
    struct root model;
    unsigned model_entry_count;
    uint8_t model_table[HALITE_PAGE_BYTES];

    uint8_t scratch[MAX_LEVELS + 1][HALITE_PAGE_BYTES]; /* By level; 0 is for comparisons. */
};

static struct paging paging_of(const struct halite_cpu *cpu)
{
    if (!(cpu->cr0 & CR0_PG)) {
        return (struct paging){ 0 };
    }
    if (cpu->efer & EFER_LMA) {
        return (struct paging){ cpu->cr4 & CR4_LA57 ? 5 : 4, 8, 9, 512, 256, 256, true };
    }
    /* 32-bit kernels split the address space where they like, but all own its last quarter. */
    if (cpu->cr4 & CR4_PAE) {
        return (struct paging){ 3, 8, 9, 4, 4, 3, true };
    }
    return (struct paging){ 2, 4, 10, 1024, 1024, 768, (cpu->cr4 & CR4_PSE) != 0 };
}

/* CR3 without its PCID and control bits. */
static uint64_t root_address(const struct halite_cpu *cpu)
{
    switch (paging_of(cpu).levels) {
    case 2:
        return cpu->cr3 & (BIT(32) - BIT(12));
    case 3:
        return cpu->cr3 & (BIT(32) - BIT(5));
    default:
        return cpu->cr3 & ENTRY_ADDRESS;
    }
}

bool halite_space_is_live(struct halite_space space, const struct halite_cpu *cpu)
{
    uint64_t root = root_address(cpu);

    return !space.is_kernel && paging_of(cpu).levels &&
           (root == space.root || (space.has_twin && root == space.root + HALITE_PAGE_BYTES));
}

static uint64_t entry_at(const struct paging *paging, const uint8_t *table, size_t index)
{
    return paging->entry_bytes == 8 ? load_le64(table + index * 8) : load_le32(table + index * 4);
}

/* What an entry leads to, without the flags that differ between copies of it; 0 if nothing. */
static uint64_t target_at(const struct paging *paging, const uint8_t *table, size_t index)
{
    uint64_t entry = entry_at(paging, table, index);

    return entry & ENTRY_PRESENT ? entry & (ENTRY_ADDRESS | ENTRY_PRESENT) : 0;
}

/* Sets *table to NULL if there is no RAM at the address, or none that was ever written. */
static bool read_table(struct walk *walk, uint64_t address, unsigned level, const uint8_t **table,
                       struct halite_error *err)
{
    uint32_t page = halite_machine_page_at(walk->machine, address);

    *table = NULL;
    if (page == HALITE_NO_PAGE || !halite_memory_populated(walk->memory, page)) {
        return true;
    }
    const uint8_t *bytes =
        walk->memory->page(walk->memory->opaque, page, walk->scratch[level], err);

    if (!bytes) {
        return false;
    }
    *table = bytes + address % HALITE_PAGE_BYTES;
    return true;
}

static bool report_pages(struct walk *walk, uint32_t page, uint32_t end, struct halite_error *err)
{
    const struct halite_walk_visitor *visitor = walk->visitor;

    uint32_t end_rank = halite_page_set_rank(walk->pages, end);

    for (uint32_t rank = halite_page_set_rank(walk->pages, page); rank < end_rank;
         rank++, walk->budget--) {
        if (walk->reported[rank / 64] == UINT64_MAX) {
            rank |= 63;
        } else if (!bit_test(walk->reported, rank)) {
            if (!walk->is_announced && !visitor->space(visitor->opaque, walk->root.space, err)) {
                return false;
            }
            walk->is_announced = true;
            bit_set(walk->reported, rank);
            if (halite_page_set_rank(walk->pages, page) != rank ||
                !halite_page_set_has(walk->pages, page)) {
                page = halite_page_set_at(walk->pages, rank);
            }
            if (!visitor->page(visitor->opaque, page++, err)) {
                return false;
            }
        }
    }
    return true;
}

/* A large page may span several ranges and the holes between them. */
static bool report_span(struct walk *walk, uint64_t start, uint64_t end, struct halite_error *err)
{
    const struct halite_range *ranges = walk->machine->ranges;
    size_t count = walk->machine->range_count;
    size_t at = LOWER_BOUND(i, count, halite_range_end(&ranges[i]) <= start);

    for (; at < count && ranges[at].address < end; at++, walk->budget--) {
        const struct halite_range *range = &ranges[at];
        uint64_t from = (MAX(start, range->address) - range->address) >> PAGE_SHIFT;
        uint64_t to = (MIN(end, halite_range_end(range)) - range->address) >> PAGE_SHIFT;

        if (!report_pages(walk, range->first_page + from, range->first_page + to, err)) {
            return false;
        }
    }
    return true;
}

static bool visit_mapping(struct walk *walk, uint64_t virtual, uint64_t physical, uint64_t bytes,
                          struct halite_error *err)
{
    uint64_t offset = virtual - physical;

    if (walk->pass == PASS_FIND_DIRECT_MAP) {
        if (offset != walk->run.offset) {
            walk->run = (struct linear_run){ .offset = offset };
        }
        walk->run.bytes += bytes;
        if (walk->run.bytes > walk->direct_map.bytes) {
            walk->direct_map = walk->run;
        }
        return true;
    }
    if (walk->pass == PASS_KERNEL && walk->direct_map.bytes && offset == walk->direct_map.offset) {
        return true;
    }
    bool after_gap = walk->is_announced && virtual - walk->virtual_end >= 2 * MIB;

    walk->virtual_end = virtual + bytes;
    if (after_gap && walk->visitor->gap && !walk->visitor->gap(walk->visitor->opaque, err)) {
        return false;
    }
    return report_span(walk, physical, physical + bytes, err);
}

static bool is_leaf(const struct paging *paging, unsigned level, uint64_t entry)
{
    bool may_be_large = level == 2 || (level == 3 && paging->levels > 3);

    return level == 1 || (may_be_large && paging->has_large_pages && (entry & ENTRY_LARGE));
}

static uint64_t leaf_address(const struct paging *paging, unsigned level, uint64_t entry,
                             uint64_t bytes)
{
    uint64_t address = entry & ENTRY_ADDRESS & ~(bytes - 1);

    /* PSE-36 keeps address bits 32 to 39 of a 4 MiB page in bits 13 to 20. */
    return paging->levels == 2 && level == 2 ? address | (entry >> 13 & 0xff) << 32 : address;
}

/* Whether this pass comes to the table for the first time. */
static bool enter_table(struct walk *walk, uint64_t address)
{
    uint32_t page = halite_machine_page_at(walk->machine, address);
    uint32_t rank = halite_page_set_rank(walk->pages, page);

    if (!halite_page_set_has(walk->pages, page) || bit_test(walk->entered, rank)) {
        return false;
    }
    bit_set(walk->entered, rank);
    return true;
}

static bool walk_table(struct walk *walk, uint64_t address, unsigned level, uint64_t base,
                       struct halite_error *err)
{
    const struct paging *paging = &walk->root.paging;
    bool is_root = level == paging->levels, is_user = walk->pass == PASS_USER;
    /* These are 32 bytes long, share their page, and have no user bit. */
    bool is_pae_root = is_root && level == 3;
    uint64_t required = ENTRY_PRESENT | (is_user && !is_pae_root ? ENTRY_USER : 0);
    uint64_t span = BIT(PAGE_SHIFT + (level - 1) * paging->index_bits);
    size_t index = 0, end = BIT(paging->index_bits);
    const uint8_t *table;

    if (is_root) {
        index = is_user || paging->levels < 4 ? 0 : paging->user_entries;
        end = is_user ? paging->user_entries : paging->root_entries;
    }
    if (!is_pae_root && !enter_table(walk, address)) {
        return true;
    }
    if (!read_table(walk, address, level, &table, err)) {
        return false;
    }
    for (; table && index < end && walk->budget-- > 0; index++) {
        uint64_t entry = entry_at(paging, table, index), virtual = base + index * span;

        if ((entry & required) != required) {
            continue;
        }
        if (is_leaf(paging, level, entry)
                ? !visit_mapping(walk, virtual, leaf_address(paging, level, entry, span), span, err)
                : !walk_table(walk, entry & ENTRY_ADDRESS, level - 1, virtual, err)) {
            return false;
        }
    }
    return true;
}

static bool walk_root(struct walk *walk, struct root root, struct halite_error *err)
{
    walk->root = root;
    walk->is_announced = false;
    return walk_table(walk, root.space.root, root.paging.levels, 0, err);
}

static void begin_pass(struct walk *walk, enum pass pass)
{
    int64_t count = halite_page_set_count(walk->pages);

    walk->pass = pass;
    walk->budget = BUDGET_BASE + MIN((int64_t)walk->machine->page_count * BUDGET_PER_PAGE,
                                     count * (BUDGET_PER_TABLE + BUDGET_PER_PAGE));
    memset(walk->entered, 0, DIV_UP(count, 64) * sizeof(uint64_t));
}

/* The two tables of an isolated pair map the same user space, and different kernels. */
static bool are_twins(const struct paging *paging, const uint8_t *even, const uint8_t *odd)
{
    bool maps_user = false, kernels_differ = false;

    for (size_t i = 0; i < paging->root_entries; i++) {
        uint64_t target = target_at(paging, even, i);
        bool differs = target != target_at(paging, odd, i);

        if (i >= paging->kernel_entry) {
            kernels_differ |= differs;
        } else if (differs) {
            return false;
        } else {
            maps_user |= target != 0;
        }
    }
    return maps_user && kernels_differ;
}

/* Linux's page-table isolation flips bit 12 of CR3. The even table is the one with the kernel. */
static bool resolve_twin(struct walk *walk, struct root *root, struct halite_error *err)
{
    uint64_t address = root->space.root & ~(uint64_t)HALITE_PAGE_BYTES;
    const uint8_t *even, *odd;

    if (root->paging.levels < 4) {
        return true;
    }
    if (!read_table(walk, address, 0, &even, err) ||
        !read_table(walk, address + HALITE_PAGE_BYTES, 1, &odd, err)) {
        return false;
    }
    if (even && odd && are_twins(&root->paging, even, odd)) {
        root->space = (struct halite_space){ .root = address, .has_twin = true };
    }
    return true;
}

static bool consider_as_model(struct walk *walk, struct root root, struct halite_error *err)
{
    const struct paging *paging = &root.paging;
    const uint8_t *table;
    unsigned count = 0;

    if (!read_table(walk, root.space.root, 0, &table, err)) {
        return false;
    }
    for (size_t i = paging->kernel_entry; table && i < paging->root_entries; i++) {
        count += target_at(paging, table, i) != 0;
    }
    if (count > walk->model_entry_count) {
        walk->model = root;
        walk->model_entry_count = count;
        memcpy(walk->model_table, table, (size_t)paging->root_entries * paging->entry_bytes);
    }
    return true;
}

static bool walk_live_spaces(struct walk *walk, struct halite_error *err)
{
    for (size_t i = 0; i < walk->machine->cpu_count; i++) {
        const struct halite_cpu *cpu = &walk->machine->cpus[i];
        struct root root = { .paging = paging_of(cpu), .space.root = root_address(cpu) };

        if (root.paging.levels &&
            !(resolve_twin(walk, &root, err) && consider_as_model(walk, root, err) &&
              walk_root(walk, root, err))) {
            return false;
        }
    }
    return true;
}

/* The entry that the scan looks at first. One that maps the table itself is in no other root. */
static size_t choose_probe(const struct walk *walk)
{
    const struct paging *paging = &walk->model.paging;
    size_t probe = paging->root_entries - 1;

    for (; probe > paging->kernel_entry; probe--) {
        uint64_t target = target_at(paging, walk->model_table, probe);

        if (target && (target & ENTRY_ADDRESS) != walk->model.space.root) {
            break;
        }
    }
    return probe;
}

/* Not quite all entries need agree: some kernels keep a few for each process, or sync lazily. */
static bool maps_model_kernel(const struct walk *walk, const uint8_t *table)
{
    const struct paging *paging = &walk->model.paging;
    unsigned same = 0, different = 0;

    for (size_t i = paging->kernel_entry; i < paging->root_entries; i++) {
        uint64_t target = target_at(paging, walk->model_table, i);

        if (target != target_at(paging, table, i)) {
            different++;
        } else if (target) {
            same++;
        }
    }
    return same && same >= 3 * different;
}

/*
 * A scan reads too little of each page for the processor to see what comes next. Where pages do not
 * lie side by side this is of no use, but a prefetch cannot fault.
 */
static void look_ahead(const uint8_t *page, size_t offset)
{
    __builtin_prefetch(
        (const void *)((uintptr_t)page + LOOK_AHEAD_PAGES * HALITE_PAGE_BYTES + offset));
}

static bool scan_page(struct walk *walk, uint64_t address, size_t probe, struct halite_error *err)
{
    const struct paging *paging = &walk->model.paging;
    uint64_t wanted = target_at(paging, walk->model_table, probe);
    size_t root_bytes = (size_t)paging->root_entries * paging->entry_bytes;
    const uint8_t *bytes;

    /* Only PAE has several roots in a page, and its walk leaves scratch[0] alone. */
    if (!read_table(walk, address, 0, &bytes, err)) {
        return false;
    }
    look_ahead(bytes, probe * paging->entry_bytes);
    for (size_t at = 0; bytes && at < HALITE_PAGE_BYTES; at += root_bytes) {
        struct root root = { .paging = *paging, .space.root = address + at };

        if (target_at(paging, bytes + at, probe) == wanted && maps_model_kernel(walk, bytes + at) &&
            !(resolve_twin(walk, &root, err) && walk_root(walk, root, err))) {
            return false;
        }
    }
    return true;
}

/* With EPT the host never sees CR3 being written, so sleeping processes are found by their look. */
static bool walk_other_spaces(struct walk *walk, struct halite_error *err)
{
    uint64_t limit = walk->model.paging.levels < 4 ? BIT(32) : BIT(52);
    size_t probe = choose_probe(walk);
    /* Ranges may alias the same RAM any number of times. */
    uint64_t pages_left = 2 * (uint64_t)halite_page_set_count(walk->pages);

    for (size_t i = 0; i < walk->machine->range_count; i++) {
        const struct halite_range *range = &walk->machine->ranges[i];
        uint32_t end = range->first_page + range->page_count;

        for (uint32_t page = halite_page_set_next(walk->pages, range->first_page);
             page < end && pages_left && walk->budget > 0;
             page = halite_page_set_next(walk->pages, page + 1), pages_left--) {
            uint64_t at = range->address + (page - range->first_page) * HALITE_PAGE_BYTES;

            if (at >= limit) {
                return true;
            }
            if (!scan_page(walk, at, probe, err)) {
                return false;
            }
        }
    }
    return true;
}

/* The direct map would put all that is left in physical order, ahead of the mappings that tell. */
static bool walk_kernel(struct walk *walk, struct halite_error *err)
{
    struct root root = walk->model;
    uint64_t ram_bytes = halite_machine_ram_pages(walk->machine) * HALITE_PAGE_BYTES;

    root.space = (struct halite_space){ .root = root.space.root, .is_kernel = true };
    begin_pass(walk, PASS_FIND_DIRECT_MAP);
    if (!walk_root(walk, root, err)) {
        return false;
    }
    /* Some kernels have no direct map, and a 32-bit kernel's covers only low memory. */
    if (walk->direct_map.bytes < MIN(ram_bytes / 2, 256 * MIB)) {
        walk->direct_map.bytes = 0;
    }
    begin_pass(walk, PASS_KERNEL);
    return walk_root(walk, root, err);
}

/*
 * A 64-bit kernel's heap has no mapping but the direct map, where it lies among file caches and
 * free pages. What gives it away is that it points there.
 */
static bool walk_heap(struct walk *walk, struct halite_error *err)
{
    const struct halite_machine *machine = walk->machine;
    unsigned levels = walk->root.paging.levels;

    if (levels < 4 || !walk->direct_map.bytes) {
        return true;
    }
    uint64_t base = walk->direct_map.offset | ~(BIT(PAGE_SHIFT + 9 * levels) - 1);
    uint64_t bytes = halite_range_end(&machine->ranges[machine->range_count - 1]);

    for (uint32_t page = halite_page_set_next(walk->pages, 0), rank = 0; page != HALITE_NO_PAGE;
         page = halite_page_set_next(walk->pages, page + 1), rank++) {
        if (bit_test(walk->reported, rank) || !halite_memory_populated(walk->memory, page)) {
            continue;
        }
        const uint8_t *data = walk->memory->page(walk->memory->opaque, page, walk->scratch[0], err);
        unsigned pointers = 0;

        for (size_t at = 0; data && at < HEAP_SAMPLE_BYTES; at += 8) {
            look_ahead(data, at);
            pointers += load_le64(data + at) - base < bytes;
        }
        if (!data || (pointers >= HEAP_POINTERS && !report_pages(walk, page, page + 1, err))) {
            return false;
        }
    }
    return true;
}

bool halite_pagewalk(const struct halite_machine *machine, const struct halite_memory *memory,
                     const struct halite_page_set *pages, const struct halite_walk_visitor *visitor,
                     struct halite_error *err)
{
    AUTO_FREE struct walk *walk = halite_alloc(1, sizeof(*walk), err);
    uint32_t count = halite_page_set_count(pages);
    AUTO_FREE uint64_t *reported = halite_bitmap_new(count, err);
    AUTO_FREE uint64_t *entered = halite_bitmap_new(count, err);

    if (!walk || !reported || !entered) {
        return false;
    }
    walk->reported = reported;
    walk->entered = entered;
    walk->machine = machine;
    walk->memory = memory;
    walk->pages = pages;
    walk->visitor = visitor;

    begin_pass(walk, PASS_USER);
    if (!walk_live_spaces(walk, err)) {
        return false;
    }
    return !walk->model_entry_count ||
           (walk_other_spaces(walk, err) && walk_kernel(walk, err) && walk_heap(walk, err));
}
