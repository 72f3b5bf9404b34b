/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Moves huge pages of this process into RAM that is registered with a userfaultfd, so that they
 * need not be copied in as small pages and collapsed afterwards. For one thread at a time.
 */
#ifndef HALITE_MOVER_H
#define HALITE_MOVER_H

#include "halite/host/ram.h"

/* Borrows the fd. Fails before Linux 6.8, and where the host gives no huge pages. */
struct halite_mover;
struct halite_mover *halite_mover_new(int uffd, struct halite_error *err);
void halite_mover_free(struct halite_mover *mover);

/* Whether a frame in which the guest has pages stands a chance. For any thread. */
bool halite_mover_merges(const struct halite_mover *mover);

/*
 * Puts the huge page at `from` into the frame at `to`, and wakes its waiters. Pages that the frame
 * has keep their contents. They are missing for a moment, so nobody else may fill the frame
 * meanwhile, by any userfaultfd. If it returns false, both are as they were.
 */
bool halite_mover_move(struct halite_mover *mover, uint8_t *to, uint8_t *from);

#endif
