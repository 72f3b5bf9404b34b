/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The pages that the guest has given up, as to a balloon. They are zero from then on, whatever the
 * image has for them.
 *
 * The engine's threads block discards for each step of their work. So a discard finds them all at
 * rest, and no page that it removes is on its way in, or in the midst of a move. An engine that
 * allows no discards has NULL, which it may block, unblock and search.
 */
#ifndef HALITE_DISCARDS_H
#define HALITE_DISCARDS_H

#include "halite/format/metadata.h"
#include "halite/guest/installer.h"

/* Wraps both installers, which then leave discarded pages out and need discards blocked. */
struct halite_discards;
struct halite_discards *halite_discards_new(const struct halite_machine *machine,
                                            struct halite_installer *installer,
                                            struct halite_installer *cold_installer,
                                            struct halite_error *err);
void halite_discards_free(struct halite_discards *discards);

/* These do not nest. */
void halite_discards_block(struct halite_discards *discards);
void halite_discards_unblock(struct halite_discards *discards);

/* While blocked: if the page is discarded, gives its run of such pages in an aligned window. */
bool halite_discards_find(const struct halite_discards *discards, uint32_t page, uint32_t window,
                          struct halite_extent *run);

/* Until it unblocks them, the caller has the engine to itself. */
void halite_discards_begin(struct halite_discards *discards);

/* Returns whether the page is new to them. */
bool halite_discards_add(struct halite_discards *discards, uint32_t page);

#endif
