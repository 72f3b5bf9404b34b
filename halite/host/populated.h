/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Which pages of RAM hold data. */
#ifndef HALITE_POPULATED_H
#define HALITE_POPULATED_H

#include "halite/host/ram.h"

/*
 * Sets the bit of each page that may hold data, without touching any. Swapped pages do; where the
 * kernel will not tell, all do.
 */
void halite_ram_find_populated(const struct halite_ram *ram, uint64_t *populated);

/*
 * Makes every page zero in place, as pinned and shared memory need. It populates only hugetlb
 * memory, whose holes cannot be found.
 */
bool halite_ram_zero(const struct halite_ram *ram, struct halite_error *err);

#endif
