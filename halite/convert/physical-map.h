/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Works out the guest-physical map of a guest that stock QEMU saved, which records none. */
#ifndef HALITE_PHYSICAL_MAP_H
#define HALITE_PHYSICAL_MAP_H

#include "halite/guest/machine.h"

/* Adds ranges for the RAM that the machine started with, or none if its place is in doubt. */
bool halite_physical_map_derive(struct halite_machine *machine, struct halite_error *err);

/* Whether the block is the guest's memory, as opposed to a device's or the firmware's. */
bool halite_ram_block_is_memory(const struct halite_ram_block *block);

/* The lowest guest-physical address of a page, if it has one. */
bool halite_page_address(const struct halite_machine *machine, uint32_t page, uint64_t *address);

#endif
