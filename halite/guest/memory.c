/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/guest/memory.h"

#include <string.h>

#include "halite/base/util.h"

bool halite_memory_populated(const struct halite_memory *memory, uint32_t page)
{
    return !memory->populated || bit_test(memory->populated, page);
}

bool halite_page_is_zero(const uint8_t *bytes)
{
    static const uint8_t zeros[HALITE_PAGE_BYTES];

    return memcmp(bytes, zeros, HALITE_PAGE_BYTES) == 0;
}
