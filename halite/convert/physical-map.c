/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A PC's main memory is one RAM block, or one for each NUMA node, laid end to end. It starts at
 * address 0, stops somewhere below 4 GiB to leave room for devices, and goes on from 4 GiB. QEMU
 * tells the firmware where it stops through the CMOS, which is in the stream. The addresses of
 * DIMMs are not.
 */
#include "halite/convert/physical-map.h"

#include <stdio.h>
#include <string.h>

#include "halite/base/glib.h"
#include "halite/convert/device-state.h"

enum {
    CMOS_ABOVE_16_MIB = 0x34, /* Two bytes, */
    CMOS_ABOVE_4_GIB = 0x5b,  /* and three, counting 64 KiB. */
    CMOS_UNIT_BYTES = 64 * 1024,
};

#define HIGH_START (4 * GIB)
/* With AMD vCPUs, high memory moves to 1 TiB if it, or the PCI window after it, nears that. */
#define CERTAIN_HIGH_END (948 * GIB)

struct main_memory {
    const struct halite_ram_block *blocks[HALITE_MAX_RAM_BLOCKS];
    size_t count;
    uint64_t bytes;
};

static const char *backend_name(const struct halite_ram_block *block)
{
    static const char old_prefix[] = "/objects/";

    return block->name + (g_str_has_prefix(block->name, old_prefix) ? strlen(old_prefix) : 0);
}

bool halite_ram_block_is_memory(const struct halite_ram_block *block)
{
    /* What belongs to a device on a bus has a slash in its name. These have no bus. */
    static const char *const others[] = {
        "pc.bios", "pc.rom", "system.flash", "vga.", "vmsvga.", "qxl.", "tpm-", "kvmvapic",
    };
    const char *name = backend_name(block);

    for (size_t i = 0; i < ARRAY_COUNT(others); i++) {
        if (g_str_has_prefix(name, others[i])) {
            return false;
        }
    }
    return !strchr(name, '/');
}

static bool add_named(struct main_memory *memory, const struct halite_machine *machine,
                      const char *name)
{
    for (size_t i = 0; i < machine->block_count; i++) {
        if (strcmp(backend_name(&machine->blocks[i]), name) == 0) {
            memory->blocks[memory->count++] = &machine->blocks[i];
            memory->bytes += machine->blocks[i].page_count * HALITE_PAGE_BYTES;
            return true;
        }
    }
    return false;
}

/* The order of NUMA nodes is known only when libvirt named them. */
static void find_main_memory(struct main_memory *memory, const struct halite_machine *machine)
{
    const struct halite_ram_block *only = NULL;
    size_t count = 0;
    char name[32];

    if (add_named(memory, machine, "pc.ram") || add_named(memory, machine, "microvm.ram")) {
        return;
    }
    do {
        snprintf(name, sizeof(name), "ram-node%zu", memory->count);
    } while (add_named(memory, machine, name));

    for (size_t i = 0; i < machine->block_count; i++) {
        if (halite_ram_block_is_memory(&machine->blocks[i])) {
            only = &machine->blocks[i];
            count++;
        }
    }
    if (!memory->count && count == 1) {
        add_named(memory, machine, backend_name(only));
    }
}

/* 0 unless the CMOS agrees with the size of RAM, as the guest can write to it. */
static uint64_t low_bytes_by_cmos(const uint8_t *cmos, uint64_t bytes)
{
    const uint8_t *low = cmos + CMOS_ABOVE_16_MIB, *high = cmos + CMOS_ABOVE_4_GIB;
    uint64_t low_bytes = 16 * MIB + (uint64_t)(low[0] | low[1] << 8) * CMOS_UNIT_BYTES;
    uint64_t high_units = (uint64_t)(high[0] | high[1] << 8 | high[2] << 16);

    if (low_bytes > bytes || low_bytes > HIGH_START ||
        (bytes - low_bytes) / CMOS_UNIT_BYTES % (1 << 24) != high_units) {
        return 0;
    }
    return high_units || bytes > HIGH_START ? low_bytes : bytes;
}

static uint64_t low_bytes_by_default(const char *type, uint64_t bytes)
{
    if (strstr(type, "q35")) {
        return bytes < 2816 * MIB ? bytes : 2 * GIB;
    }
    if (strcmp(type, "microvm") == 0) {
        return MIN(bytes, 3 * GIB);
    }
    return bytes < 3584 * MIB ? bytes : 3 * GIB;
}

/* Maps bytes `from` to `to` of main memory at `address`. */
static bool map_part(struct halite_machine *machine, const struct main_memory *memory,
                     uint64_t from, uint64_t to, uint64_t address, struct halite_error *err)
{
    uint64_t block_start = 0;

    for (size_t i = 0; i < memory->count; i++) {
        const struct halite_ram_block *block = memory->blocks[i];
        uint64_t block_end = block_start + block->page_count * HALITE_PAGE_BYTES;
        uint64_t start = MAX(from, block_start), end = MIN(to, block_end);
        struct halite_range range = {
            .address = address + (start - from),
            .first_page = block->first_page + (uint32_t)((start - block_start) / HALITE_PAGE_BYTES),
            .page_count = (uint32_t)((end - start) / HALITE_PAGE_BYTES),
        };

        if (start < end && !halite_machine_add_range(machine, range, err)) {
            return false;
        }
        block_start = block_end;
    }
    return true;
}

bool halite_physical_map_derive(struct halite_machine *machine, struct halite_error *err)
{
    g_autofree struct main_memory *memory = g_new0(struct main_memory, 1);
    const uint8_t *cmos = halite_device_state_cmos(&machine->state_body);

    find_main_memory(memory, machine);
    uint64_t low = cmos ? low_bytes_by_cmos(cmos, memory->bytes) : 0;

    if (!low) {
        low = low_bytes_by_default(machine->type, memory->bytes);
    }
    bool is_high_in_doubt = HIGH_START + memory->bytes - low > CERTAIN_HIGH_END;

    return map_part(machine, memory, 0, low, 0, err) &&
           (is_high_in_doubt || map_part(machine, memory, low, memory->bytes, HIGH_START, err));
}

bool halite_page_address(const struct halite_machine *machine, uint32_t page, uint64_t *address)
{
    for (size_t i = 0; i < machine->range_count; i++) {
        const struct halite_range *range = &machine->ranges[i];

        if (page >= range->first_page && page - range->first_page < range->page_count) {
            *address = range->address + (page - range->first_page) * HALITE_PAGE_BYTES;
            return true;
        }
    }
    return false;
}
