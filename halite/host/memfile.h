/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * RAM that is a shared mapping of a file in memory: a memfd, or a file on tmpfs or hugetlbfs. Its
 * pages belong to the file, so taking them out of the mapping loses nothing, and only a hole in the
 * file is a missing page. On hugetlb, every range is of whole huge pages.
 */
#ifndef HALITE_MEMFILE_H
#define HALITE_MEMFILE_H

#include "halite/host/ram.h"

#define HALITE_POOL_REMEDY "raise vm.nr_hugepages, or the limit of QEMU's cgroup"

/* Whether this host can save and restore lazily a shared RAM block of that size. */
bool halite_memfile_suits(const struct halite_mapping *mapping, uint64_t bytes,
                          struct halite_error *why);

/* Whether the file is on hugetlbfs, with pages of 2 MiB. */
bool halite_memfile_is_hugetlb(int fd);

/*
 * Another process could open a file that has a name. A write lease shows that none has it open, and
 * makes one that tries wait, for fs.lease-break-time at most.
 */
bool halite_memfile_claim(const struct halite_ram *ram, struct halite_error *err);
void halite_memfile_release(const struct halite_ram *ram);
/* Between those two: fails if another process has tried. */
bool halite_memfile_is_still_ours(const struct halite_ram *ram, struct halite_error *err);
/*
 * Or instead, many times a second: keeps *deadline_us set for as long as another process waits, and
 * fails shortly before the kernel would let that in.
 */
bool halite_memfile_keep_claim(const struct halite_ram *ram, uint64_t *deadline_us,
                               struct halite_error *err);

/*
 * Whether there are holes in hugetlb RAM. hugetlbfs does not tell where, and reading one through a
 * mapping takes a page from the pool, or raises SIGBUS if that has none.
 */
bool halite_memfile_hides_holes(const struct halite_ram *ram);

/*
 * Fills the holes in mapped hugetlb memory, or fails where a plain access would end in SIGBUS. Even
 * a reservation does not bind a cgroup or a NUMA node.
 */
bool halite_memfile_take_from_pool(uint8_t *host, size_t bytes, struct halite_error *err);

/* Reads from a RAM block, past its mapping. A hole reads as zeros, and stays a hole. */
bool halite_memfile_read(const struct halite_mapping *mapping, uint64_t offset, uint8_t *to,
                         size_t bytes, struct halite_error *err);

/*
 * Registers a RAM block for a restore, so that every page faults. Small pages are freed. Hugetlb
 * pages stay in their file with their old bytes, since the pool might not give them back.
 */
bool halite_memfile_empty(const struct halite_mapping *mapping, size_t bytes, int uffd,
                          struct halite_error *err);
/* Once it has no holes that are not zero: lets the kernel use transparent huge pages again. */
void halite_memfile_end_restore(const struct halite_ram *ram);

/* These take a range that is registered for minor faults, and wake those who wait in it. */

/* Maps the pages that the file has. Returns whether that was all of them. */
bool halite_memfile_map(int uffd, uint64_t address, size_t bytes, bool hugetlb);

/*
 * Maps one page, of zeros if the file has none. If the host has no memory for it, the fault comes
 * again a little later.
 */
void halite_memfile_answer(int uffd, uint64_t address, bool hugetlb);

#endif
