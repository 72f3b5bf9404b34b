/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Read leases. One can be had only while nothing has the file open for writing, and it makes a
 * later writer wait, but for no longer than fs.lease-break-time.
 */
#ifndef HALITE_LEASE_H
#define HALITE_LEASE_H

#include <stdbool.h>
#include <stdint.h>

/* Whether `fd` can read a regular file that stores its bytes, as those of /proc do not. */
bool halite_lease_suits(int fd);

/*
 * Opens such a file again and leases that description, which takes its owner or CAP_LEASE. The
 * lease lasts until every duplicate of the result is closed. Returns the new fd, or a negative
 * errno. It gives no access that `fd` lacks.
 */
int halite_lease_take(int fd);

/* Leases this description itself, as F_RDLCK or F_WRLCK. Returns 0, or a negative errno. */
int halite_lease_set(int fd, int type);

/* fs.lease-break-time. */
uint64_t halite_lease_break_us(void);

/* Whether a writer is waiting, or has waited long enough. Any holder of the fd may ask. */
bool halite_lease_is_broken(int leased_fd);

/*
 * For a file or directory on a file system that others than this host's kernel can write to: its
 * name, such as "NFS". Else NULL.
 */
const char *halite_shared_fs_name(int fd);

/*
 * Whether a lease failed, with that errno, because of such a file system and not of a writer. With
 * an errno of 0, whether one may fail so later.
 */
bool halite_lease_is_withheld(int fd, int os_errno);

#endif
