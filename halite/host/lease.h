/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Read leases. `virsh restore F; virsh save dom F` truncates F before QEMU hears of it. A lease
 * makes such a writer wait, and tells us to bring in the rest of the image first.
 */
#ifndef HALITE_LEASE_H
#define HALITE_LEASE_H

#include <stdbool.h>
#include <stdint.h>

/*
 * Opens the regular file behind `fd` again and leases that description, which takes its owner or
 * CAP_LEASE. The lease lasts until every duplicate of the result is closed. Returns the new fd, or
 * a negative errno. It gives no access that `fd` lacks.
 */
int halite_lease_take(int fd);

/* Whether a writer is waiting, or has waited long enough. Any holder of the fd may ask. */
bool halite_lease_is_broken(int leased_fd);

/* How long the kernel holds a writer back. */
uint64_t halite_lease_grace_us(void);

#endif
