/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* One order from the traces of several runs. */
#ifndef HALITE_TRACE_MERGE_H
#define HALITE_TRACE_MERGE_H

#include "halite/guest/trace.h"

/*
 * Appends a touch for each memory block that any trace has. Those in the most traces come first,
 * so that what every run needs is not diluted by what one run needed. Ties keep their order.
 */
bool halite_trace_merge(struct halite_trace *merged, const struct halite_trace *traces,
                        size_t count, uint32_t memory_block_pages, struct halite_error *err);

#endif
