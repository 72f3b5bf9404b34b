/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A guest's RAM as it is mapped in this process. */
#ifndef HALITE_RAM_H
#define HALITE_RAM_H

#include "halite/guest/installer.h"
#include "halite/guest/memory.h"

#define HALITE_HUGE_BYTES (HALITE_HUGE_PAGES * HALITE_PAGE_BYTES)

struct halite_mapping {
    uint8_t *host;
    bool anonymous;    /* Private anonymous memory. */
    bool preallocated; /* Every page is to have memory behind it, even if it is zero. */
    int shared_fd;     /* The file behind a shared mapping, or -1. */
    uint64_t shared_offset;
    bool hugetlb;                       /* That file has hugetlb pages of 2 MiB. */
    bool named;                         /* It had a name, by which others could come to share it. */
    const struct halite_template *tmpl; /* What this is a private mapping of, or NULL; */
    uint32_t tmpl_page;                 /* and from which of its pages. */
};

struct halite_ram {
    const struct halite_machine *machine;
    const struct halite_mapping *mappings; /* One for each of its RAM blocks. */
};

/* The page must be in a RAM block. */
uint8_t *halite_ram_address(const struct halite_ram *ram, uint32_t page);
const struct halite_mapping *halite_ram_mapping(const struct halite_ram *ram, uint32_t page);

/* Whether any RAM block is a shared mapping; and whether any is of hugetlb pages. */
bool halite_ram_is_shared(const struct halite_ram *ram);
bool halite_ram_is_hugetlb(const struct halite_ram *ram);

/* Where each RAM block starts, as userfaultfd speaks of it. The caller frees the result. */
uint64_t *halite_ram_addresses(const struct halite_ram *ram, struct halite_error *err);

/* Copies pages into `ram`, which it borrows. */
struct halite_installer halite_ram_installer(const struct halite_ram *ram);

#endif
