/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What the faults of a restore that does not record say about the image's order.
 *
 * A fault brings in its whole locality block, so it hides all other touches there. Most often
 * those are few, and the fault stands for its memory block alone. But where block after block is
 * missed, the guest uses the whole region, and each fault stands for all that it brought in.
 */
#ifndef HALITE_MISSES_H
#define HALITE_MISSES_H

#include "halite/guest/trace-aging.h"
#include "halite/read/reader.h"

/* Appends to `lacked` what the order should gain, in order of need. Reads the page map. */
bool halite_misses_interpret(struct halite_reader *reader, const struct halite_trace *faults,
                             struct halite_trace *lacked, enum halite_evidence *evidence,
                             struct halite_error *err);

#endif
