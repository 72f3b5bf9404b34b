/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A set of page numbers whose cost follows what it holds, not the size of RAM, which a file is free
 * to claim. Once sealed it numbers its pages from 0, so that tables about them can be as small.
 */
#ifndef HALITE_PAGE_SET_H
#define HALITE_PAGE_SET_H

#include "halite/guest/machine.h"

/* For pages below `page_count`. */
struct halite_page_set;
struct halite_page_set *halite_page_set_new(uint32_t page_count, struct halite_error *err);
void halite_page_set_free(struct halite_page_set *set);
DEFINE_AUTO(halite_page_set)

bool halite_page_set_add(struct halite_page_set *set, uint32_t page, struct halite_error *err);
void halite_page_set_remove(struct halite_page_set *set, uint32_t page);
bool halite_page_set_has(const struct halite_page_set *set, uint32_t page);

/* The functions below need this. The set must not change afterwards, and threads may share it. */
void halite_page_set_seal(struct halite_page_set *set);

uint32_t halite_page_set_count(const struct halite_page_set *set);
/* How many of its pages are below `page`, which may be any number. */
uint32_t halite_page_set_rank(const struct halite_page_set *set, uint32_t page);
/* The page of that rank; and the first at or after `page`. HALITE_NO_PAGE if there is none. */
uint32_t halite_page_set_at(const struct halite_page_set *set, uint32_t rank);
uint32_t halite_page_set_next(const struct halite_page_set *set, uint32_t page);

#endif
