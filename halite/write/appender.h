/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Lays records into the output, one after another, and keeps the index of what it has written.
 * For one thread at a time, except where noted.
 */
#ifndef HALITE_APPENDER_H
#define HALITE_APPENDER_H

#include "halite/write/batch.h"

/* `pages`, which is sealed and borrowed, has all that batches may hold. */
struct halite_appender;
struct halite_appender *halite_appender_new(int fd, const struct halite_machine *machine,
                                            const struct halite_page_set *pages,
                                            struct halite_error *err);
void halite_appender_free(struct halite_appender *appender);

/*
 * Makes it an incremental image, unless there are no block references; before it begins. `sources`
 * has, by rank, each page's block reference plus 1, or else what is no such number. Both are
 * borrowed.
 */
void halite_appender_borrow(struct halite_appender *appender, const struct halite_block_refs *refs,
                            const uint32_t *sources);

/* In this order: the preamble and head; any number of batches; the index and trailer. */
bool halite_appender_begin(struct halite_appender *appender, const struct halite_layout *layout,
                           struct halite_error *err);
bool halite_appender_add(struct halite_appender *appender, struct halite_batch *batch,
                         struct halite_error *err);
bool halite_appender_end(struct halite_appender *appender, const struct halite_trace *trace,
                         struct halite_error *err);

/* For any thread. Cancelling makes a write that waits for a pipe fail, now or later. */
void halite_appender_cancel(struct halite_appender *appender);
struct halite_id halite_appender_id(const struct halite_appender *appender);
uint64_t halite_appender_bytes(struct halite_appender *appender);

#endif
