/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Appends an image to a file or pipe: takes pages in the order that the packer chose, compresses
 * them on a pool of threads, cuts them into locality blocks and keeps the index.
 */
#ifndef HALITE_WRITER_H
#define HALITE_WRITER_H

#include "halite/format/block-refs.h"
#include "halite/guest/memory.h"
#include "halite/guest/trace.h"
#include "halite/write/appender.h"
#include "halite/write/layout.h"

/*
 * `pages`, which is sealed, has all that may be added. The layout must be settled. Everything is
 * borrowed until the writer is freed.
 */
struct halite_writer;
struct halite_writer *
halite_writer_new(struct halite_appender *appender, const struct halite_machine *machine,
                  const struct halite_memory *memory, const struct halite_page_set *pages,
                  const struct halite_layout *layout, struct halite_error *err);
void halite_writer_free(struct halite_writer *writer);

/* Starts the image, before anything is added. The appender is then the writer's to drive. */
bool halite_writer_begin(struct halite_writer *writer, struct halite_error *err);

/*
 * Gives chains of equal pages: by a page's rank, the next page plus 1, or 0. Only the head of a
 * chain is added to the writer. A chain has at most HALITE_MAX_PAGE_COPIES more.
 */
void halite_writer_set_copies(struct halite_writer *writer, const uint32_t *next_copy);

/*
 * Adds the pages of one memory block, which are read later. Each vCPU's access order has a block
 * of its own open; all other origins share one. Waits while the pool is behind.
 */
bool halite_writer_add(struct halite_writer *writer, struct halite_origin origin,
                       const uint32_t *pages, uint32_t count, struct halite_error *err);

/* Adds a block whose units are compressed already. Flush before the first, and add no more pages.
 */
bool halite_writer_add_block(struct halite_writer *writer, const struct halite_block *block,
                             struct halite_error *err);

/* Closes the open blocks, so that they precede whatever is added later. */
bool halite_writer_flush(struct halite_writer *writer, struct halite_error *err);

bool halite_writer_finish(struct halite_writer *writer, const struct halite_trace *trace,
                          struct halite_error *err);

/* These two are for any thread. */
void halite_writer_cancel(struct halite_writer *writer);
uint64_t halite_writer_done_pages(struct halite_writer *writer); /* With their copies. */

#endif
