/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Joins an incremental image to the files that hold the blocks it borrows. */
#ifndef HALITE_ANCESTORS_H
#define HALITE_ANCESTORS_H

#include "halite/format/extent-map.h"
#include "halite/read/reader.h"

bool halite_source_read_preamble(struct halite_source *source, struct halite_preamble *preamble,
                                 struct halite_error *err);
/* Whether the source begins as an incremental image does. It must allow random access. */
bool halite_source_is_incremental(struct halite_source *source);

/* Reads what an image or a partial image has to lend. */
struct halite_extent_map *halite_extent_map_read(struct halite_source *source,
                                                 struct halite_error *err);

/*
 * Extends the reader's source with the borrowed blocks, from those of these sources that serve, in
 * any order. It takes references. Fails, naming the ancestor, unless every block is there.
 */
bool halite_ancestors_attach(struct halite_reader *reader, struct halite_source *const *sources,
                             size_t count, struct halite_error *err);

#endif
