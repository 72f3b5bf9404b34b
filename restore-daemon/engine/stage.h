/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The staging area: huge pages, laid out as RAM is, in which cold memory gathers until a frame is
 * complete and can move into the guest whole. It is the guest's future memory, so it costs only
 * the pages that the guest has meanwhile. Frames move within one process, and while one does,
 * nothing else may fill it: so there must be no other engine.
 *
 * Where there is hugetlb RAM nothing moves. Instead, all that is for such RAM gathers in place.
 */
#ifndef HALITE_STAGE_H
#define HALITE_STAGE_H

#include "halite/host/ram.h"
#include "halite/host/uffd.h"

/* Borrows what the arguments point to, which are the same RAM. Fails where it is of no use. */
struct halite_stage;
struct halite_stage *halite_stage_new(struct halite_ram ram, struct halite_uffd_ram registered,
                                      struct halite_error *err);
void halite_stage_free(struct halite_stage *stage);

/* For any thread. The first places pages in the guest at once; the second may only stage them. */
struct halite_installer halite_stage_direct_installer(struct halite_stage *stage);
struct halite_installer halite_stage_cold_installer(struct halite_stage *stage);

/* Places pages of one frame that either installer has had, if they are only staged. */
bool halite_stage_serve(struct halite_stage *stage, uint32_t first_page, uint32_t count,
                        struct halite_error *err);

/*
 * A frame takes its huge page at once, and fills slowly. These give the pages that have been taken
 * ahead like that, and set how many may be: frames that would go past that come as small pages.
 */
uint64_t halite_stage_unfilled_pages(const struct halite_stage *stage);
void halite_stage_limit_unfilled(struct halite_stage *stage, uint64_t pages);

/* Forgets pages of one frame, which then comes as small pages. No other thread may be using it. */
void halite_stage_discard(struct halite_stage *stage, uint32_t first_page, uint32_t count);

/* The same for all of a frame that it holds, once the guest has what was staged. */
void halite_stage_forget(struct halite_stage *stage, uint32_t frame);

/* Whether the frame has staged pages; and whether it has to be settled, even with none. */
bool halite_stage_holds(const struct halite_stage *stage, uint32_t frame);
bool halite_stage_owes(const struct halite_stage *stage, uint32_t frame);

/* Whether the guest can have the page only with all of its frame. */
bool halite_stage_is_whole(const struct halite_stage *stage, uint32_t page);

/*
 * Gives the guest a frame that it holds, once the installers have had all its stored pages. No
 * thread may be using them for that frame, or settling another.
 */
bool halite_stage_settle(struct halite_stage *stage, uint32_t frame, struct halite_error *err);

#endif
