/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A stream that is accepted can be written back, and then reads as the same guest. */
#include <string.h>

#include "halite/convert/guest.h"
#include "tests/fuzz/fuzz.h"

static void require_same_memory(const struct halite_guest *a, const struct halite_guest *b)
{
    const struct halite_memory *left = halite_page_store_memory(a->store);
    const struct halite_memory *right = halite_page_store_memory(b->store);
    uint8_t scratch[2][HALITE_PAGE_BYTES];
    struct halite_error err;

    require(a->machine->page_count == b->machine->page_count);
    for (uint32_t page = 0; page < a->machine->page_count; page++) {
        if (halite_memory_populated(left, page) || halite_memory_populated(right, page)) {
            const uint8_t *x = left->page(left->opaque, page, scratch[0], &err);
            const uint8_t *y = right->page(right->opaque, page, scratch[1], &err);

            require(x && y && memcmp(x, y, HALITE_PAGE_BYTES) == 0);
        }
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    AUTO_CLOSE int in = memory_file(data, size);
    struct halite_error err;
    AUTO(halite_guest) *first = halite_guest_read_stream(in, 0, &err);

    if (!first) {
        return 0;
    }
    AUTO_CLOSE int out = memory_file(NULL, 0);

    require(halite_guest_write_stream(first, out, &err));
    AUTO(halite_guest) *second = halite_guest_read_stream(out, 0, &err);

    require(second && second->machine->cpu_count == first->machine->cpu_count);
    require_same_memory(first, second);
    return 0;
}
