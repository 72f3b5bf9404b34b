/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Orders over a year of saves. Work is a range of memory blocks, given in MiB. */
#include <criterion/criterion.h>

#include "halite/base/util.h"
#include "halite/guest/trace-aging.h"

enum {
    BLOCK_PAGES = 2,
    BLOCKS_PER_MIB = 128,
    PAGES_PER_MIB = BLOCKS_PER_MIB * BLOCK_PAGES,
    DAYS = 365,
};

static struct halite_error err;
static struct halite_machine *machine;
static struct halite_trace order;

static void begin(void)
{
    machine = halite_machine_new("pc", &err);
    cr_assert(machine && halite_machine_add_block(machine, "ram", 8 * GIB, &err));
}

static void end(void)
{
    halite_trace_clear(&order);
    halite_machine_free(machine);
}
TestSuite(aging, .init = begin, .fini = end);

static void see(enum halite_evidence evidence, uint32_t first_mib, uint32_t mib)
{
    struct halite_trace touches = { 0 };
    bool good = true;

    for (uint32_t i = 0; i < mib * BLOCKS_PER_MIB; i++) {
        uint32_t page = first_mib * PAGES_PER_MIB + i * BLOCK_PAGES + random() % BLOCK_PAGES;

        good &= halite_trace_add(&touches, (struct halite_touch){ page, 0 }, &err);
    }
    cr_assert(good &&
              halite_trace_age(&order, machine,
                               (struct halite_news){ &touches, evidence, BLOCK_PAGES }, &err));
    halite_trace_clear(&touches);
}

/* Whether the order has that work, whole and in sequence, from `at_mib` on. */
static bool has_at(uint32_t at_mib, uint32_t first_mib, uint32_t mib)
{
    bool good = (size_t)(at_mib + mib) * BLOCKS_PER_MIB <= order.count;

    for (uint32_t i = 0; good && i < mib * BLOCKS_PER_MIB; i++) {
        good = order.touches[at_mib * BLOCKS_PER_MIB + i].page / BLOCK_PAGES ==
               first_mib * BLOCKS_PER_MIB + i;
    }
    return good;
}

static size_t order_mib(void)
{
    return DIV_UP(order.count, BLOCKS_PER_MIB);
}

Test(aging, traces_keep_the_latest_work_and_the_one_before)
{
    for (uint32_t day = 0; day < DAYS; day++) {
        see(HALITE_SAW_ALL, 6 * day, 6);
    }
    cr_assert(order_mib() == 12 && has_at(0, 6 * (DAYS - 1), 6) && has_at(6, 6 * (DAYS - 2), 6));
}

Test(aging, traces_of_an_idle_guest_wear_down_only_a_large_order)
{
    see(HALITE_SAW_ALL, 100, 256);
    see(HALITE_SAW_ALL, 0, 1);
    cr_assert_eq(order_mib(), 192);
    for (uint32_t day = 0; day < DAYS; day++) {
        see(HALITE_SAW_ALL, 0, 1);
    }
    cr_assert(order_mib() == 32 && has_at(0, 0, 1) && has_at(1, 100, 31));
}

Test(aging, seeing_nothing_changes_nothing)
{
    see(HALITE_SAW_ALL, 100, 256);
    see(HALITE_SAW_ALL, 0, 0);
    cr_assert(order_mib() == 256 && has_at(0, 100, 256));
}

Test(aging, stray_misses_neither_pile_up_nor_displace_the_front)
{
    see(HALITE_SAW_ALL, 0, 12);
    see(HALITE_SAW_MISSES, 50, 2);
    cr_assert(order_mib() == 14 && has_at(12, 50, 2));
    for (uint32_t day = 0; day < DAYS; day++) {
        see(HALITE_SAW_MISSES, 100 + 2 * day, 2);
    }
    cr_assert(order_mib() == 32 && has_at(0, 0, 12) && has_at(16, 100 + 2 * (DAYS - 1), 2));
}

Test(aging, a_move_goes_to_the_front_only_if_it_is_large)
{
    see(HALITE_SAW_ALL, 0, 64);
    see(HALITE_SAW_MOVE, 100, 4);
    cr_assert(has_at(0, 0, 32) && has_at(32, 100, 4));
    see(HALITE_SAW_MOVE, 200, 64);
    cr_assert(order_mib() == 128 && has_at(0, 0, 8) && has_at(8, 200, 64));
}
