/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What a restore learns of the order in which the guest wants its memory. For one thread. */
#ifndef HALITE_LEARNING_H
#define HALITE_LEARNING_H

#include "halite/read/reader.h"

/* Fill in the first two fields, which are borrowed, and leave the rest zero. */
struct halite_learning {
    const struct halite_machine *machine;
    struct halite_cpu_threads cpu_threads;

    struct halite_trace recorded; /* Every touch, while the engine records. */
    struct halite_trace missed;   /* Later faults, on blocks that were not there yet. */
    struct halite_trace order;    /* For the next save, once concluded. */
    bool has_read;
};

void halite_learning_clear(struct halite_learning *learning);

/* Adds an engine's touches, and changes them. Those that cannot be kept cost only order. */
void halite_learning_add(struct halite_learning *learning, struct halite_trace *touches,
                         bool recorded);

/*
 * Recording takes a fault for each memory block. That pays for what a waiting guest needs for its
 * first answer, and this tells when so much has been recorded. For a guest that is at work it does
 * not pay at all. Misses teach the rest.
 */
bool halite_learning_has_enough(const struct halite_learning *learning);

/* Writes what was recorded as a trace file. */
bool halite_learning_write(const struct halite_learning *learning, const char *path,
                           struct halite_error *err);

/*
 * Begins `order` with the image's trace. It and the next read the image's index from `source`, but
 * order is not worth waiting out an outage for. Only the first call does anything.
 */
bool halite_learning_read(struct halite_learning *learning, const struct halite_reader *reader,
                          struct halite_source *source, struct halite_error *err);

/*
 * Does that, and adds the guest's touches if it ran. On failure, `order` has what could be made.
 * It needs no source if that has been called and the reader has all of the page map.
 */
bool halite_learning_conclude(struct halite_learning *learning, struct halite_reader *reader,
                              struct halite_source *source, bool guest_ran,
                              struct halite_error *err);

#endif
