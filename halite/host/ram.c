/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/ram.h"

#include <string.h>

#include "halite/base/util.h"

uint8_t *halite_ram_address(const struct halite_ram *ram, uint32_t page)
{
    const struct halite_ram_block *block = halite_machine_block_of(ram->machine, page);

    return ram->mappings[block - ram->machine->blocks].host +
           (page - block->first_page) * HALITE_PAGE_BYTES;
}

const struct halite_mapping *halite_ram_mapping(const struct halite_ram *ram, uint32_t page)
{
    return &ram->mappings[halite_machine_block_of(ram->machine, page) - ram->machine->blocks];
}

bool halite_ram_is_shared(const struct halite_ram *ram)
{
    bool any = false;

    for (size_t i = 0; i < ram->machine->block_count; i++) {
        any |= ram->mappings[i].shared_fd >= 0;
    }
    return any;
}

bool halite_ram_is_hugetlb(const struct halite_ram *ram)
{
    bool any = false;

    for (size_t i = 0; i < ram->machine->block_count; i++) {
        any |= ram->mappings[i].hugetlb;
    }
    return any;
}

uint64_t *halite_ram_addresses(const struct halite_ram *ram, struct halite_error *err)
{
    uint64_t *addresses = halite_alloc(ram->machine->block_count, sizeof(*addresses), err);

    for (size_t i = 0; addresses && i < ram->machine->block_count; i++) {
        addresses[i] = (uintptr_t)ram->mappings[i].host;
    }
    return addresses;
}

static bool put_pages(void *opaque, uint32_t first_page, uint32_t count, const uint8_t *bytes,
                      struct halite_error *err)
{
    (void)err;
    memcpy(halite_ram_address(opaque, first_page), bytes, count * HALITE_PAGE_BYTES);
    return true;
}

struct halite_installer halite_ram_installer(const struct halite_ram *ram)
{
    return (struct halite_installer){ .put = put_pages, .opaque = (void *)ram };
}
