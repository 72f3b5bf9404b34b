/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The part of a remote that one verification reads. Objects and chunks fall into 100 slots by their
 * hashes, so runs that take the slots in turn cover all that stays there meanwhile.
 */
#ifndef HALITE_REMOTE_SHARE_H
#define HALITE_REMOTE_SHARE_H

#include "halite/remote/objects.h"

#define HALITE_SHARE_SLOTS 100u

/* `count` slots from `first`, going round; and whatever has been noted as damaged. */
struct halite_share *halite_share_new(struct halite_transfer *transfer, unsigned first,
                                      unsigned count, struct halite_error *err);
void halite_share_free(struct halite_share *share);
DEFINE_AUTO(halite_share)

/* A value as a checkpoint uses it. Uses with the same `claim` need only one reading. */
struct halite_shared_value {
    const char *folder;
    const uint8_t *hash;
    uint64_t claim; /* What else is checked of it, such as its size. */
};

/* These go by transfer->share, without which everything is due. For any thread. */
bool halite_share_is_due(const struct halite_transfer *transfer, struct halite_shared_value value);
void halite_share_mark_intact(const struct halite_transfer *transfer,
                              struct halite_shared_value value);

#endif
