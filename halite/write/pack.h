/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Saves guest memory as an image: decides the order of the pages and drives the writer. Every
 * front end saves through this.
 *
 * One thread calls new, then survey, then touch and step in any mixture, then finish. Stats and
 * cancel are for any thread.
 */
#ifndef HALITE_PACK_H
#define HALITE_PACK_H

#include "halite/guest/memory.h"
#include "halite/guest/trace.h"
#include "halite/write/compare.h"
#include "halite/write/writer.h"

/* All zeros is the default. */
struct halite_pack_options {
    struct halite_layout layout;
    enum halite_order order;
    bool keep_duplicates; /* Look for neither equal nor similar pages. */

    /*
     * Optional, but both or neither, and borrowed: what to store the differences from, and what to
     * fill in for the next save, as for halite_compare(). What is worth borrowing depends on all
     * the touches, so nothing is then written or released before the first step.
     */
    const struct halite_parent *parent;
    struct halite_hashes *hashes;

    /* Optional, and borrowed: the rest of the memory, which then has a `populated` bitmap. */
    struct halite_packed_memory *packed;
};

struct halite_pack_stats {
    uint64_t total_pages;
    uint64_t done_pages; /* Stored, borrowed, reused, or found to be zero or a duplicate. */
    uint64_t borrowed_pages;
    uint64_t reused_pages; /* In packed blocks that were copied as they are. */
    uint64_t traced_pages;
    uint64_t image_bytes;
};

/*
 * Appends an image to `fd`. The fd, the machine and the memory are borrowed until the packer is
 * freed. Never blocks, and does not yet look at the memory.
 */
struct halite_packer;
struct halite_packer *halite_packer_new(int fd, const struct halite_machine *machine,
                                        const struct halite_memory *memory,
                                        const struct halite_pack_options *options,
                                        struct halite_error *err);
/* Abandons an unfinished image. Nothing reads the memory after this. */
void halite_packer_free(struct halite_packer *packer);
DEFINE_AUTO(halite_packer)

/* Walks the guest's page tables. No page has been released by the time it returns. */
bool halite_packer_survey(struct halite_packer *packer, struct halite_error *err);

/* Places the memory blocks of these touches next, unless they have a place already. */
bool halite_packer_touch(struct halite_packer *packer, const struct halite_touch *touches,
                         size_t count, struct halite_error *err);

/* Places about a megabyte of the pages that nothing touched. Sets *done when none is left. */
bool halite_packer_step(struct halite_packer *packer, bool *done, struct halite_error *err);

/* Places whatever is left and writes the index and the trailer. Does not sync the file. */
bool halite_packer_finish(struct halite_packer *packer, struct halite_error *err);

/* Makes the other calls fail soon with HALITE_CANCELLED, even while a pipe is stalled. */
void halite_packer_cancel(struct halite_packer *packer);

struct halite_pack_stats halite_packer_stats(struct halite_packer *packer);

#endif
