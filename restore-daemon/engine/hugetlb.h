/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Fills hugetlb RAM, which a guest can be given only by whole frames. Pages are written straight
 * into the guest's own huge pages, through a second mapping of their file, and the guest's mapping
 * gets a frame once that is complete. So a restore takes no other memory however its image is laid
 * out, and gives nothing back to the pool, where another guest could take it.
 *
 * What it writes replaces what was there: there must be no other engine.
 */
#ifndef HALITE_HUGETLB_H
#define HALITE_HUGETLB_H

#include "halite/host/ram.h"

/*
 * Borrows what `ram` points to, and the fd, with which the hugetlb blocks are registered for minor
 * faults. Reserves any page that they lack, and fails if the pool cannot give it.
 */
struct halite_hugetlb;
struct halite_hugetlb *halite_hugetlb_new(struct halite_ram ram, int uffd,
                                          struct halite_error *err);
void halite_hugetlb_free(struct halite_hugetlb *hugetlb);

/* Whether the frame is hugetlb memory at all. The rest take only such frames. */
bool halite_hugetlb_has(const struct halite_hugetlb *hugetlb, uint32_t frame);

/* Takes pages of one frame. For any thread. */
bool halite_hugetlb_put(struct halite_hugetlb *hugetlb, uint32_t page, uint32_t count,
                        const uint8_t *bytes, struct halite_error *err);

enum halite_hugetlb_state {
    HALITE_HUGETLB_STALE,   /* It holds whatever it did before the restore. */
    HALITE_HUGETLB_BEGUN,   /* Pages have been put. */
    HALITE_HUGETLB_SETTLED, /* It is the guest's, and is written no more. */
};

enum halite_hugetlb_state halite_hugetlb_state(const struct halite_hugetlb *hugetlb,
                                               uint32_t frame);

/*
 * Once all its stored pages have been put: makes the rest zero, and gives the frame to the guest,
 * unless it is a hole. It may be called again, but by one thread only.
 */
bool halite_hugetlb_settle(struct halite_hugetlb *hugetlb, uint32_t frame,
                           struct halite_error *err);

#endif
