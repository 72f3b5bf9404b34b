/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Whatever the tables hold, the walk ends, reads only populated RAM, and reports each page once.
 * The input is two vCPUs' registers, then edits to empty memory: 2 bytes of index, 8 of entry.
 */
#include "halite/base/bytes.h"
#include "halite/guest/pagewalk.h"
#include "tests/fuzz/fuzz.h"

enum {
    TABLE_PAGES = 16,
    RAM_PAGES = 1024,
    VCPUS = 2,
    CPU_BYTES = 32,
    EDIT_BYTES = 10
};

struct guest {
    uint8_t tables[TABLE_PAGES * HALITE_PAGE_BYTES];
    uint64_t populated[RAM_PAGES / 64], reported[RAM_PAGES / 64];
    bool has_space, has_kernel;
};

static const uint8_t *read_page(void *opaque, uint32_t page, uint8_t *scratch,
                                struct halite_error *err)
{
    struct guest *guest = opaque;

    (void)err;
    require(page < TABLE_PAGES && bit_test(guest->populated, page));
    return memcpy(scratch, guest->tables + page * HALITE_PAGE_BYTES, HALITE_PAGE_BYTES);
}

static bool visit_space(void *opaque, struct halite_space space, struct halite_error *err)
{
    struct guest *guest = opaque;

    (void)err;
    require(!guest->has_kernel);
    guest->has_space = true;
    guest->has_kernel = space.is_kernel;
    return true;
}

static bool visit_page(void *opaque, uint32_t page, struct halite_error *err)
{
    struct guest *guest = opaque;

    (void)err;
    require(guest->has_space && page < RAM_PAGES && !bit_test(guest->reported, page));
    bit_set(guest->reported, page);
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct halite_range ranges[] = {
        { 0, 0, 160 },
        { MIB, 256, 256 },
        { GIB, 0, TABLE_PAGES }, /* An alias. */
        { 4 * GIB, 512, 512 },
    };
    struct halite_error err;
    AUTO(halite_machine) *machine = halite_machine_new("pc", &err);
    AUTO_FREE struct guest *guest = halite_alloc(1, sizeof(*guest), &err);

    require(guest && machine &&
            halite_machine_add_block(machine, "pc.ram", RAM_PAGES * HALITE_PAGE_BYTES, &err));
    for (size_t i = 0; i < ARRAY_COUNT(ranges); i++) {
        require(halite_machine_add_range(machine, ranges[i], &err));
    }
    for (; machine->cpu_count < VCPUS && size >= CPU_BYTES; data += CPU_BYTES, size -= CPU_BYTES) {
        struct halite_cpu cpu = { load_le64(data), load_le64(data + 8), load_le64(data + 16),
                                  load_le64(data + 24) };

        require(halite_machine_add_cpu(machine, cpu, &err));
    }
    for (; size >= EDIT_BYTES; data += EDIT_BYTES, size -= EDIT_BYTES) {
        size_t at = (size_t)(data[0] | data[1] << 8) * 8 % sizeof(guest->tables);

        memcpy(guest->tables + at, data + 2, 8);
        bit_set(guest->populated, at / HALITE_PAGE_BYTES);
    }
    struct halite_memory memory = { .page = read_page,
                                    .populated = guest->populated,
                                    .opaque = guest };
    struct halite_walk_visitor visitor = { visit_space, visit_page, guest, NULL };

    struct halite_page_set *pages = halite_memory_survey(&memory, machine, &err);

    require(pages && halite_pagewalk(machine, &memory, pages, &visitor, &err));
    halite_page_set_free(pages);
    return 0;
}
