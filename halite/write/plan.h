/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The order for memory that no trace covers, and what page tables tell about the traced rest. */
#ifndef HALITE_PLAN_H
#define HALITE_PLAN_H

#include "halite/format/block.h"
#include "halite/guest/memory.h"
#include "halite/guest/trace.h"
#include "halite/write/layout.h"

/* `pages`, which is sealed, has those that may hold data. Everything is borrowed. */
struct halite_plan;
struct halite_plan *halite_plan_new(const struct halite_machine *machine,
                                    const struct halite_memory *memory,
                                    const struct halite_page_set *pages, enum halite_order order,
                                    uint32_t memory_block_pages, struct halite_error *err);
void halite_plan_free(struct halite_plan *plan);

/*
 * Moves memory blocks out of physical order, to follow earlier ones that they resemble. Takes
 * signatures by rank, with 0 for a page that needs no place. Call it before halite_plan_next().
 */
bool halite_plan_group(struct halite_plan *plan, const uint32_t *signatures,
                       struct halite_error *err);

/* Gives a page of each memory block that has any, in order, some twice. False at the end. */
bool halite_plan_next(struct halite_plan *plan, uint32_t *page, struct halite_origin *origin);

/*
 * The vCPU to credit with a touch, or HALITE_UNKNOWN_CPU. Under KVM most faults come from kernel
 * workers, which name no vCPU. Then it is the one that runs in the page's address space.
 * Several that share a space are each given separate regions of it, as threads tend to have.
 */
uint32_t halite_plan_attribute(struct halite_plan *plan, struct halite_touch touch);

#endif
