/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Lists guest pages in guest virtual order, from x86 page tables.
 *
 * The tables are the guest's data and may be hostile or half-written. The walk's time and memory
 * are in proportion to the pages that it is given whatever they hold, and its result only ever
 * affects order.
 */
#ifndef HALITE_PAGEWALK_H
#define HALITE_PAGEWALK_H

#include "halite/guest/memory.h"

struct halite_space {
    uint64_t root;  /* Guest-physical address of the top table. */
    bool is_kernel; /* The kernel's mappings and heap; else one user address space. */
    bool has_twin;  /* Page-table isolation: user mode runs on the table in the next page. */
};

struct halite_walk_visitor {
    /*
     * Begins an address space that has pages to report. Those that vCPUs are using come first,
     * the kernel's last.
     */
    bool (*space)(void *opaque, struct halite_space space, struct halite_error *err);
    /* The next page of that space. A page is reported once in a whole walk. */
    bool (*page)(void *opaque, uint32_t page, struct halite_error *err);
    void *opaque;
    /* Optional. The next pages of that space lie 2 MiB or more beyond the last. */
    bool (*gap)(void *opaque, struct halite_error *err);
};

/*
 * `pages`, which is sealed, has those that may be reported or read as tables. Fails only if memory
 * cannot be read or allocated, or the visitor fails.
 */
bool halite_pagewalk(const struct halite_machine *machine, const struct halite_memory *memory,
                     const struct halite_page_set *pages, const struct halite_walk_visitor *visitor,
                     struct halite_error *err);

/* Whether the vCPU is running in that user address space. */
bool halite_space_is_live(struct halite_space space, const struct halite_cpu *cpu);

#endif
