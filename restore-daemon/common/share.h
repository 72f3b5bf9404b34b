/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The only memory that engines have in common. Its layout is part of the daemon's protocol. */
#ifndef HALITE_SHARE_H
#define HALITE_SHARE_H

#include <stdatomic.h>
#include <stdint.h>

#include "halite/base/error.h"

/*
 * What engines that read from one disk tell each other, so that one guest's fill yields to another
 * guest's faults. Both are times by halite_now_us(). They publish nothing, and are not trusted.
 */
struct halite_disk_share {
    _Atomic uint64_t urgent_us; /* When an engine last waited for faulted or traced blocks. */
    _Atomic uint64_t cold_us;   /* When one last read cold blocks while yielding to another. */
};

/* Those of all disks. A disk's entry is chosen by its device number. */
struct halite_disk_shares {
    struct halite_disk_share disks[251];
};

/* Makes a file for them, which nobody can shrink or grow. Returns it, or -1. */
int halite_disk_shares_create(struct halite_error *err);

/* Maps such a file, whoever made it. NULL if it is none. */
struct halite_disk_shares *halite_disk_shares_map(int fd);
void halite_disk_shares_free(struct halite_disk_shares *shares);

/* The entry for the disk that a file is on, or NULL. `shares` may be NULL. */
struct halite_disk_share *halite_disk_share_of(struct halite_disk_shares *shares, int fd);

#endif
