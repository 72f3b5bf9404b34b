/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Sizes as people type them. */
#include <criterion/criterion.h>

#include "halite/base/util.h"
#include "halite/text/sizes.h"

Test(sizes, takes_the_usual_spellings)
{
    static const char *const texts[] = {
        "65536", "065536", "65536B", "0x10000", "64k",     "64K",
        "64kb",  "64KiB",  "64Ki",   " 64 kB ", "0.0625M", "64.0k"
    };

    for (size_t i = 0; i < ARRAY_COUNT(texts); i++) {
        uint64_t bytes = 0;

        cr_assert(parse_size(texts[i], &bytes) && bytes == 64 * KIB, "%s", texts[i]);
    }
}

Test(sizes, refuses_rather_than_guesses)
{
    static const char *const texts[] = { "",     "k",     "-4k",    "64x",
                                         "64kk", "8.000", "65,536", "0.1k",
                                         "1e3",  "0x",    "16E",    "99999999999999999999" };

    for (size_t i = 0; i < ARRAY_COUNT(texts); i++) {
        uint64_t bytes;

        cr_assert_not(parse_size(texts[i], &bytes), "%s", texts[i]);
    }
}

Test(sizes, prints_three_figures_or_the_exact_size)
{
    cr_assert_eq(strcmp(format_size(1023).text, "1023 B"), 0);
    cr_assert_eq(strcmp(format_size(64 * KIB).text, "64 KiB"), 0);
    cr_assert_eq(strcmp(format_size(1536 * MIB).text, "1.50 GiB"), 0);
    cr_assert_eq(strcmp(format_size(UINT64_MAX).text, "16 EiB"), 0);
}
