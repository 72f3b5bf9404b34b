/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Sets guest RAM aside: moves its page tables to another address, so that the guest faults on
 * every page and the frozen copy costs neither time nor memory. Shared RAM faults likewise, but
 * its pages stay in their file, and its part of the copy is only empty room.
 */
#ifndef HALITE_ASIDE_H
#define HALITE_ASIDE_H

#include "halite/host/ram.h"

/* Everything is borrowed. RAM that `is_registered` with the fd already is left so. */
struct halite_aside;
struct halite_aside *halite_aside_new(const struct halite_ram *ram, int uffd, bool is_registered,
                                      struct halite_error *err);

/*
 * Nothing may write to RAM meanwhile, and nobody may answer faults. On failure, part may have been
 * moved: what is in the copy must still be given back.
 */
bool halite_aside_move(struct halite_aside *aside, struct halite_error *err);

/* How far that got in a RAM block that is not small. */
uint32_t halite_aside_moved_pages(const struct halite_aside *aside, size_t block);

/* The frozen copy. */
const struct halite_ram *halite_aside_copy(const struct halite_aside *aside);

/* Whether a RAM block is small enough that it is copied instead, and so never faults. */
bool halite_aside_is_small(const struct halite_ram_block *block);

/*
 * For shared RAM of small pages: where its page tables went, so that it can be read without faults.
 * Freeing them is slow, and best done bit by bit.
 */
uint8_t *halite_aside_original(const struct halite_aside *aside, uint32_t page);

/* Unregisters RAM and drops the copy. Private pages that were not given back become zero. */
void halite_aside_free(struct halite_aside *aside);

#endif
