/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The walk, on page tables built here as a guest kernel would build them. */
#include <criterion/criterion.h>

#include "halite/base/bytes.h"
#include "halite/base/util.h"
#include "halite/guest/pagewalk.h"
#include "halite/write/plan.h"

enum {
    PAGE = 4096,
    LOW_PAGES = 4096, /* At address 0; as many again are at 4 GiB. */
    RAM_PAGES = 2 * LOW_PAGES,
    TABLE_PAGES = 1024, /* Only these are populated. */
    MAX_SPACES = 64,

    KERNEL = 0x3,
    USER = 0x7,
    LARGE = 0x80,
};
#define NX (UINT64_C(1) << 63)
#define KERNEL_BASE UINT64_C(0xffff888000000000)
#define KERNEL_TEXT UINT64_C(0xffffffff80000000)

static struct {
    unsigned levels;
    struct halite_machine *machine;
    uint8_t *tables;
    uint32_t next_table;
    uint64_t populated[RAM_PAGES / 64];
    size_t read_count;
    bool reads_fail;

    struct halite_space spaces[MAX_SPACES];
    size_t space_count;
    uint32_t pages[RAM_PAGES];
    size_t page_count;
} guest;

static struct halite_error err;

static void clear_guest(void)
{
    halite_machine_free(guest.machine);
    free(guest.tables);
    memset(&guest, 0, sizeof(guest));
}
TestSuite(pagewalk, .fini = clear_guest);

static void new_guest(unsigned levels)
{
    clear_guest();
    guest.levels = levels;
    guest.next_table = 2;
    guest.tables = calloc(TABLE_PAGES, PAGE);
    guest.machine = halite_machine_new("pc", &err);
    cr_assert(halite_machine_add_block(guest.machine, "ram", RAM_PAGES * PAGE, &err));
    cr_assert(
        halite_machine_add_range(guest.machine, (struct halite_range){ 0, 0, LOW_PAGES }, &err));
    cr_assert(halite_machine_add_range(
        guest.machine, (struct halite_range){ 4 * GIB, LOW_PAGES, LOW_PAGES }, &err));
}

static uint64_t new_table(void)
{
    cr_assert_lt(guest.next_table, TABLE_PAGES);
    bit_set(guest.populated, guest.next_table);
    return (uint64_t)guest.next_table++ * PAGE;
}

static struct halite_cpu add_cpu(uint64_t cr3)
{
    static const uint64_t cr4[] = { [2] = 0x10, [3] = 0x20, [4] = 0x20, [5] = 0x1020 };
    struct halite_cpu cpu = { 0x80000001, cr3, cr4[guest.levels], guest.levels > 3 ? 0x500 : 0 };

    cr_assert(halite_machine_add_cpu(guest.machine, cpu, &err));
    return cpu;
}

static void map_at_level(uint64_t table, uint64_t virtual, uint64_t entry, unsigned leaf_level)
{
    size_t width = guest.levels == 2 ? 4 : 8, bits = guest.levels == 2 ? 10 : 9;

    for (unsigned level = guest.levels;; level--) {
        uint8_t *slot =
            guest.tables + table + (virtual >> (12 + (level - 1) * bits)) % (1u << bits) * width;
        uint64_t next = 0;

        memcpy(&next, slot, width);
        if (level == leaf_level) {
            memcpy(slot, &entry, width);
            return;
        }
        if (!next) {
            next = new_table() | (guest.levels == 3 && level == 3 ? 1 : entry & USER);
            memcpy(slot, &next, width);
        }
        table = next & ~(NX | 0xfff);
    }
}

static void map(uint64_t root, uint64_t virtual, uint32_t page, uint64_t flags)
{
    map_at_level(root, virtual, (uint64_t)page * PAGE | flags, 1);
}

static const uint8_t *read_page(void *opaque, uint32_t page, uint8_t *scratch,
                                struct halite_error *error)
{
    (void)opaque;
    if (guest.reads_fail) {
        halite_error_set(error, HALITE_IO, "no disk");
        return NULL;
    }
    if (!bit_test(guest.populated, page)) {
        cr_assert_fail("page %u is not populated", page);
    }
    guest.read_count++;
    return memcpy(scratch, guest.tables + (size_t)page * PAGE, PAGE);
}

static bool note_space(void *opaque, struct halite_space space, struct halite_error *error)
{
    (void)opaque, (void)error;
    guest.spaces[guest.space_count++ % MAX_SPACES] = space;
    return true;
}

static bool note_page(void *opaque, uint32_t page, struct halite_error *error)
{
    if (page >= RAM_PAGES || bit_test(opaque, page)) {
        return halite_fail(error, HALITE_INVALID, "page %u is not in RAM, or came twice", page);
    }
    bit_set(opaque, page);
    guest.pages[guest.page_count++] = page;
    return true;
}

static bool walk(void)
{
    uint64_t seen[RAM_PAGES / 64] = { 0 };
    struct halite_memory memory = { .page = read_page, .populated = guest.populated };
    struct halite_walk_visitor visitor = { note_space, note_page, seen, NULL };
    AUTO(halite_page_set) *all =
        halite_memory_survey(&(struct halite_memory){ 0 }, guest.machine, &err);

    return halite_pagewalk(guest.machine, &memory, all, &visitor, &err);
}

static void expect_pages(const uint32_t *pages, size_t count)
{
    cr_assert(walk(), "%s", err.message);
    cr_assert_eq(guest.page_count, count, "%u levels: %zu pages", guest.levels, guest.page_count);
    cr_assert_arr_eq(guest.pages, pages, count * sizeof(*pages));
}
#define EXPECT_PAGES(...)                                                                          \
    expect_pages((uint32_t[]){ __VA_ARGS__ },                                                      \
                 sizeof((uint32_t[]){ __VA_ARGS__ }) / sizeof(uint32_t))

Test(pagewalk, lists_any_mapping_in_virtual_order_in_every_mode)
{
    enum {
        COUNT = 100
    };

    for (unsigned seed = 0; seed < 200; seed++) {
        uint64_t virtual[COUNT];
        uint32_t pages[COUNT];

        srandom(seed);
        new_guest(2 + seed % 4);
        uint64_t root = new_table(),
                 user_bytes = guest.levels < 4 ? 2 * GIB : GIB << (9 * guest.levels - 19);

        for (size_t i = 0; i < COUNT; i++) {
            uint64_t step = (uint64_t)random() << 20 ^ (uint64_t)random();

            step %= random() % 2 ? 8 : user_bytes / PAGE / (COUNT + 1);
            virtual[i] = (i ? virtual[i - 1] : 0) + (step + 1) * PAGE;
            pages[i] = TABLE_PAGES + (seed + i * 997) % (LOW_PAGES - TABLE_PAGES);
        }
        for (size_t i = COUNT; i--;) {
            map(root, virtual[i], pages[i], USER | (guest.levels > 2 && i % 2 ? NX : 0));
        }
        add_cpu(root);
        expect_pages(pages, COUNT);
        cr_assert(guest.space_count == 1 && guest.spaces[0].root == root, "seed %u", seed);
    }
}

Test(pagewalk, finds_nothing_with_paging_off)
{
    new_guest(4);
    uint64_t root = new_table();

    map(root, 0, 2000, USER);
    add_cpu(root);
    guest.machine->cpus[0].cr0 = 1;
    cr_assert(walk());
    cr_assert_eq(guest.space_count + guest.read_count, 0);
}

Test(pagewalk, follows_large_pages)
{
    static const struct {
        unsigned levels, leaf_level;
        uint64_t entry;
        uint32_t first, count;
    } cases[] = {
        { 2, 2, 4 * MIB, 1024, 1024 },
        { 2, 2, 1 << 13, LOW_PAGES, 1024 }, /* PSE-36. */
        { 3, 2, 4 * GIB + 2 * MIB, LOW_PAGES + 512, 512 },
        { 4, 2, 6 * MIB | 1 << 12, 1536, 512 }, /* With the PAT bit. */
        { 4, 3, 4 * GIB, LOW_PAGES, LOW_PAGES },
        { 5, 3, 0, 0, LOW_PAGES },
    };

    for (size_t i = 0; i < ARRAY_COUNT(cases); i++) {
        new_guest(cases[i].levels);
        uint64_t root = new_table();

        map_at_level(root, GIB, cases[i].entry | USER | LARGE, cases[i].leaf_level);
        add_cpu(root);
        cr_assert(walk());
        cr_assert_eq(guest.page_count, cases[i].count, "case %zu", i);
        cr_assert_eq(guest.pages[0], cases[i].first, "case %zu", i);
    }
}

Test(pagewalk, takes_a_pae_root_from_the_middle_of_a_page)
{
    new_guest(3);
    uint64_t root = new_table() + PAGE - 32;

    map(root, GIB, 2000, USER);
    struct halite_cpu cpu = add_cpu(root | 0x18);

    EXPECT_PAGES(2000);
    cr_assert(halite_space_is_live(guest.spaces[0], &cpu));
}

/* A process of the kernel whose first root is `model`. */
static uint64_t new_process(uint64_t model)
{
    size_t bytes = guest.levels == 3 ? 32 : PAGE,
           from = guest.levels < 4 ? bytes / 4 * 3 : bytes / 2;
    uint64_t root = new_table();

    memcpy(guest.tables + root + from, guest.tables + model + from, bytes - from);
    return root;
}

Test(pagewalk, puts_live_spaces_before_sleeping_ones_and_the_kernel_last)
{
    for (unsigned levels = 2; levels <= 5; levels++) {
        new_guest(levels);
        uint64_t sleeping = new_table();

        map(sleeping, levels < 4 ? 0xf0000000 : KERNEL_TEXT, 2003, KERNEL);
        map(sleeping, 0, 2002, USER);
        map(sleeping, PAGE, 2001, USER);
        uint64_t live = new_process(sleeping);

        map(live, 0, 2001, USER);
        struct halite_cpu cpu = add_cpu(live);

        add_cpu(live);
        EXPECT_PAGES(2001, 2002, 2003);
        cr_assert_eq(guest.space_count, 3);
        cr_assert(halite_space_is_live(guest.spaces[0], &cpu));
        cr_assert(guest.spaces[1].root == sleeping && !halite_space_is_live(guest.spaces[1], &cpu));
        cr_assert(guest.spaces[2].is_kernel && !halite_space_is_live(guest.spaces[2], &cpu));
    }
}

Test(pagewalk, leaves_out_the_direct_map_and_a_root_that_maps_all_ram_for_the_kernel)
{
    new_guest(4);
    uint64_t root = new_table();

    map_at_level(root, KERNEL_BASE, KERNEL | LARGE, 3);
    map_at_level(root, KERNEL_BASE + 4 * GIB, 4 * GIB | KERNEL | LARGE, 3);
    map(root, KERNEL_TEXT, 3000, KERNEL);
    map(root, KERNEL_TEXT + PAGE, 2000, KERNEL);
    map_at_level(new_process(root), 0, KERNEL | LARGE, 3);
    add_cpu(root);
    EXPECT_PAGES(3000, 2000);
}

static uint32_t new_page_of(uint64_t word)
{
    uint64_t address = new_table();

    for (size_t at = 0; at < PAGE; at += 256) {
        store_le64(guest.tables + address + at, word);
    }
    return (uint32_t)(address / PAGE);
}

Test(pagewalk, knows_the_kernels_heap_by_its_pointers_into_the_direct_map)
{
    for (unsigned levels = 4; levels <= 5; levels++) {
        uint64_t base = levels == 4 ? KERNEL_BASE : UINT64_C(0xff11000000000000);

        new_guest(levels);
        uint64_t root = new_table();
        uint32_t heap = new_page_of(base + 4 * GIB + 8), mapped = new_page_of(base);

        new_page_of(UINT64_MAX);
        new_page_of(base + 5 * GIB);
        map_at_level(root, base, KERNEL | LARGE, 3);
        map(root, KERNEL_TEXT, 3000, KERNEL);
        map(root, 0, mapped, USER);
        add_cpu(root);
        EXPECT_PAGES(mapped, 3000, heap);
        cr_assert(guest.space_count == 2 && guest.spaces[1].is_kernel);
    }
}

Test(pagewalk, an_image_is_planned_with_the_kernel_first)
{
    struct halite_memory memory = { .page = read_page, .populated = guest.populated };
    const uint32_t expected[] = { 3000, 2000, 5, 4 };
    struct halite_origin origin;
    uint32_t page;

    new_guest(4);
    uint64_t root = new_table();
    AUTO(halite_page_set) *all =
        halite_memory_survey(&(struct halite_memory){ 0 }, guest.machine, &err);

    map(root, KERNEL_TEXT, 3000, KERNEL);
    map(root, KERNEL_TEXT + PAGE, 2000, KERNEL);
    map(root, 0, 5, USER);
    map(root, PAGE, 4, USER);
    add_cpu(root);
    struct halite_plan *plan =
        halite_plan_new(guest.machine, &memory, all, HALITE_ORDER_ACCESS, 1, &err);

    for (size_t i = 0; i < ARRAY_COUNT(expected); i++) {
        cr_assert(halite_plan_next(plan, &page, &origin) && page == expected[i]);
        cr_assert_eq(origin.kind, i < 2 ? HALITE_ORIGIN_KERNEL : HALITE_ORIGIN_USER);
    }
    cr_assert(halite_plan_next(plan, &page, &origin) && origin.kind == HALITE_ORIGIN_PHYSICAL);
    halite_plan_free(plan);
}

Test(pagewalk, finds_roots_that_each_map_themselves)
{
    new_guest(4);
    uint64_t live = new_table();

    for (uint64_t i = 0; i < 4; i++) {
        map(live, KERNEL_BASE + (i << 39), 3000, KERNEL);
    }
    uint64_t sleeping = new_process(live);

    map(sleeping, 0, 2000, USER);
    store_le64(guest.tables + live + PAGE - 8, live | KERNEL);
    store_le64(guest.tables + sleeping + PAGE - 8, sleeping | KERNEL);
    add_cpu(live);
    EXPECT_PAGES(2000, 3000);
}

Test(pagewalk, sees_through_pcid_and_page_table_isolation)
{
    new_guest(4);
    uint64_t root = new_table(), twin = new_table();

    map(root, 0, 2000, USER);
    memcpy(guest.tables + twin, guest.tables + root, PAGE / 2);
    store_le64(guest.tables + root, load_le64(guest.tables + root) | NX);
    map(root, KERNEL_TEXT, 3000, KERNEL);
    map(twin, KERNEL_TEXT, 3001, KERNEL);
    map(new_process(root), 0, 2001, USER);
    struct halite_cpu in_user = add_cpu(twin | 0x803 | NX), in_kernel = in_user;

    in_kernel.cr3 = root | 3;
    EXPECT_PAGES(2000, 2001, 3000);
    cr_assert(halite_space_is_live(guest.spaces[0], &in_user));
    cr_assert(halite_space_is_live(guest.spaces[0], &in_kernel));
}

Test(pagewalk, does_not_take_neighbouring_roots_for_twins)
{
    new_guest(4);
    uint64_t even = new_table(), odd = new_table();

    map(even, 0, 2000, USER);
    map(odd, 0, 2001, USER);
    add_cpu(even);
    struct halite_cpu second = add_cpu(odd);

    EXPECT_PAGES(2000, 2001);
    cr_assert_not(halite_space_is_live(guest.spaces[0], &second));
    cr_assert(halite_space_is_live(guest.spaces[1], &second));
}

Test(pagewalk, reads_each_page_a_few_times_whatever_the_tables_hold)
{
    enum {
        HOSTILE_PAGES = 64
    };

    for (unsigned seed = 0; seed < 100; seed++) {
        srandom(seed);
        new_guest(2 + seed % 4);
        for (size_t i = 0; i < HOSTILE_PAGES * PAGE / 8; i++) {
            uint64_t target = (uint64_t)random() % (random() % 8 ? HOSTILE_PAGES : 1 << 21);

            store_le64(guest.tables + i * 8,
                       target * PAGE | (random() % 4 ? USER : random() % PAGE));
        }
        guest.populated[0] = (uint64_t)random() << 32 | UINT32_MAX;
        add_cpu((uint64_t)random() % (HOSTILE_PAGES * PAGE));
        cr_assert(walk(), "seed %u: %s", seed, err.message);
        cr_assert_leq(guest.read_count, 8 * HOSTILE_PAGES, "seed %u", seed);
    }
}

Test(pagewalk, passes_on_a_read_error)
{
    new_guest(4);
    add_cpu(new_table());
    guest.reads_fail = true;
    cr_assert_not(walk());
    cr_assert_str_eq(err.message, "no disk");
}
