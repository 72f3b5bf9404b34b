/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include <criterion/criterion.h>

#include "halite/base/util.h"
#include "halite/guest/page-set.h"

static struct halite_error err;

Test(page_set, agrees_with_an_array_at_any_density)
{
    enum {
        PAGES = 5 * 4096 + 77
    };

    for (unsigned seed = 0; seed < 16; seed++) {
        AUTO(halite_page_set) *set = halite_page_set_new(PAGES, &err);
        unsigned short state[3] = { (unsigned short)seed };
        bool has[PAGES];
        uint32_t rank = 0, next = HALITE_NO_PAGE;

        for (uint32_t page = 0; page < PAGES; page++) {
            long chance = nrand48(state);

            has[page] = chance % (1 << seed) == 0;
            if ((has[page] || chance % 5000 == 1) && !halite_page_set_add(set, page, &err)) {
                cr_assert_fail("%s", err.message);
            }
            if (!has[page]) {
                halite_page_set_remove(set, page);
            }
        }
        halite_page_set_seal(set);
        for (uint32_t page = 0; page < PAGES; rank += has[page++]) {
            if (halite_page_set_has(set, page) != has[page] ||
                halite_page_set_rank(set, page) != rank ||
                (has[page] && halite_page_set_at(set, rank) != page)) {
                cr_assert_fail("seed %u: page %u is wrong", seed, page);
            }
        }
        for (uint32_t page = PAGES; page-- > 0;) {
            next = has[page] ? page : next;
            if (halite_page_set_next(set, page) != next) {
                cr_assert_fail("seed %u: the next from page %u is wrong", seed, page);
            }
        }
        cr_assert_eq(halite_page_set_count(set), rank);
        cr_assert_eq(halite_page_set_rank(set, HALITE_NO_PAGE), rank);
        cr_assert_eq(halite_page_set_at(set, rank), HALITE_NO_PAGE);
    }
}

Test(page_set, reaches_the_last_page_of_the_most_ram)
{
    AUTO(halite_page_set) *set = halite_page_set_new(HALITE_MAX_PAGES, &err);

    cr_assert(halite_page_set_add(set, HALITE_MAX_PAGES - 1, &err));
    halite_page_set_seal(set);
    cr_assert_eq(halite_page_set_next(set, 0), HALITE_MAX_PAGES - 1);
    cr_assert_eq(halite_page_set_next(set, HALITE_MAX_PAGES), HALITE_NO_PAGE);
    cr_assert_eq(halite_page_set_rank(set, HALITE_MAX_PAGES), 1);
}
