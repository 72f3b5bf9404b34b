/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Copy-on-access: holds RAM as it was at one instant while the guest runs on, and notes the order
 * in which the guest comes for it.
 */
#ifndef HALITE_FREEZE_H
#define HALITE_FREEZE_H

#include "halite/guest/trace.h"
#include "halite/host/ram.h"
#include "halite/host/uffd.h"
#include "halite/write/packed-memory.h"

/*
 * RAM and the fd are borrowed. Each RAM block is anonymous, or a file in memory (memfile.h) that
 * nothing else writes to. With hugetlb pages, a memory block is one of them. So is the optional
 * restore, until the thaw: it is of the same RAM, all anonymous, and the fd is then its own.
 */
struct halite_freeze;
struct halite_freeze *halite_freeze_new(const struct halite_ram *ram, int uffd,
                                        const struct halite_suspended_restore *restore,
                                        uint32_t memory_block_pages, struct halite_error *err);

/* Captures the instant. Nothing may write to RAM, or have I/O to it in flight, meanwhile. */
bool halite_freeze_capture(struct halite_freeze *freeze, struct halite_error *err);

/*
 * The memory at the instant; call it once, off the pause. As pages are released they go back to
 * the guest, so the copy never adds much to the process.
 */
struct halite_memory halite_freeze_memory(struct halite_freeze *freeze);

/* After that: the rest of the memory, or NULL if no restore is suspended. */
struct halite_packed_memory *halite_freeze_packed(const struct halite_freeze *freeze);

/* Instead of that: nothing will read the copy, so drop each page as the guest takes it. */
void halite_freeze_trace_only(struct halite_freeze *freeze);

/* Swaps in the first touches since the last call, with thread ids in place of vCPUs. */
void halite_freeze_take_touches(struct halite_freeze *freeze, struct halite_trace *touches);

/* For any thread. */
struct halite_fault_stats halite_freeze_stats(struct halite_freeze *freeze);

/* Gives the guest all that it does not yet have. Cannot fail. Nothing may be reading the copy. */
void halite_freeze_thaw(struct halite_freeze *freeze);

/* Once thawed: whether the 2 MiB around the page was partly populated at the instant. */
bool halite_freeze_was_sparse(const struct halite_freeze *freeze, uint32_t page);

/* Thaws if need be. */
void halite_freeze_free(struct halite_freeze *freeze);

#endif
