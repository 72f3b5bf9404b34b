/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Finds pages that need not be stored: those that are zero, and those that equal another. */
#ifndef HALITE_DUPLICATES_H
#define HALITE_DUPLICATES_H

#include "halite/guest/memory.h"

/*
 * Looks at those of `pages` whose bit in `pending`, by rank, is set. Clears the bit of each zero
 * page and each copy, releases them, and counts the former. Gives each page that is left its
 * halite_page_signature() in `signatures`, by rank, unless that is NULL. Returns the chains for
 * halite_writer_set_copies(), which the caller frees. Equality is by comparing every byte, never by
 * hash alone.
 */
uint32_t *halite_duplicates_find(const struct halite_memory *memory,
                                 const struct halite_page_set *pages, uint64_t *pending,
                                 uint32_t *signatures, uint64_t *zero_count,
                                 struct halite_error *err);

#endif
