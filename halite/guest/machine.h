/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Everything about a saved guest except the contents of its memory.
 *
 * Pages are numbered through all RAM blocks, in table order. Each block starts at a multiple of
 * HALITE_HUGE_PAGES, so some numbers belong to no block.
 */
#ifndef HALITE_MACHINE_H
#define HALITE_MACHINE_H

#include <stddef.h>
#include <stdint.h>

#include "halite/base/error.h"

#define HALITE_PAGE_BYTES ((size_t)4096)
#define HALITE_HUGE_PAGES 512u
#define HALITE_NO_PAGE UINT32_MAX

#define HALITE_MAX_PAGES (UINT32_C(1) << 31) /* 8 TiB */
#define HALITE_MAX_RAM_BLOCKS 4096u
#define HALITE_MAX_RANGES 16384u
#define HALITE_MAX_CPUS 4096u
#define HALITE_MAX_STATE_BYTES (UINT32_C(256) << 20)
#define HALITE_MAX_NAME_BYTES 255u

struct halite_ram_block {
    char name[HALITE_MAX_NAME_BYTES + 1]; /* QEMU's id: any bytes but NUL. */
    uint32_t first_page;
    uint32_t page_count;
};

/* Part of the guest-physical map. */
struct halite_range {
    uint64_t address;
    uint32_t first_page;
    uint32_t page_count;
};

static inline uint64_t halite_range_end(const struct halite_range *range)
{
    return range->address + range->page_count * HALITE_PAGE_BYTES;
}

/* The x86 registers that say how a vCPU translates addresses. */
struct halite_cpu {
    uint64_t cr0, cr3, cr4, efer;
};

struct halite_blob {
    uint8_t *bytes; /* From malloc(); owned by the machine. */
    size_t length;
};

struct halite_machine {
    char type[HALITE_MAX_NAME_BYTES + 1]; /* Such as "pc-q35-10.0". */
    uint32_t page_count;                  /* One past the last page of the last block. */

    struct halite_ram_block *blocks;
    size_t block_count;
    struct halite_range *ranges; /* Ascending and disjoint. */
    size_t range_count;
    struct halite_cpu *cpus;
    size_t cpu_count;

    /*
     * QEMU's own bytes. A stock stream is state_head (magic, version, configuration section), the
     * RAM sections, then state_body (device sections, end marker, JSON description).
     */
    struct halite_blob state_head, state_body;
};

struct halite_machine *halite_machine_new(const char *type, struct halite_error *err);
void halite_machine_free(struct halite_machine *machine);
DEFINE_AUTO(halite_machine)

/* These enforce the limits above. Ranges must come in ascending order, after their blocks. */
bool halite_machine_add_block(struct halite_machine *machine, const char *name, uint64_t bytes,
                              struct halite_error *err);
bool halite_machine_add_blocks_of(struct halite_machine *machine, const struct halite_machine *from,
                                  struct halite_error *err);
bool halite_machine_add_range(struct halite_machine *machine, struct halite_range range,
                              struct halite_error *err);
bool halite_machine_add_cpu(struct halite_machine *machine, struct halite_cpu cpu,
                            struct halite_error *err);
/* Copies the bytes. */
bool halite_blob_set(struct halite_blob *blob, const void *bytes, size_t length,
                     struct halite_error *err);

/* These return NULL, or HALITE_NO_PAGE, if there is none. */
const struct halite_ram_block *halite_machine_block_named(const struct halite_machine *machine,
                                                          const char *name);
const struct halite_ram_block *halite_machine_block_of(const struct halite_machine *machine,
                                                       uint32_t page);
uint32_t halite_machine_page_at(const struct halite_machine *machine, uint64_t address);
/* By host address, given where each RAM block is mapped. */
uint32_t halite_machine_page_mapped(const struct halite_machine *machine, const uint64_t *starts,
                                    uint64_t address);

/* How many of these pages, at least 1, are consecutive within one 2 MiB and so one RAM block. */
size_t halite_page_run(const uint32_t *pages, size_t count);

/* The pages of all blocks, without the gaps between them. */
uint32_t halite_machine_ram_pages(const struct halite_machine *machine);

#endif
