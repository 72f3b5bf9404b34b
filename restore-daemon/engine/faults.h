/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Takes faults and answers them, so that a fault crosses no other thread. It stays a waiter until
 * its page is in place. For the engine's loop, except where noted.
 */
#ifndef HALITE_FAULTS_H
#define HALITE_FAULTS_H

#include "restore-daemon/engine/fetch.h"

/* Everything is borrowed, and the options may change. */
struct halite_faults;
struct halite_faults *halite_faults_new(const struct halite_uffd_ram *ram,
                                        struct halite_placement *placement,
                                        struct halite_blocks *blocks, struct halite_fetch *fetch,
                                        const struct halite_engine_options *options,
                                        struct halite_error *err);
void halite_faults_free(struct halite_faults *faults);

/* If these fail, there is a fault that will never be answered. */
bool halite_faults_take(struct halite_faults *faults, struct halite_error *err);
bool halite_faults_advance(struct halite_faults *faults, struct halite_error *err);

/* How long the oldest has waited, or 0; and in *cause, what failed it, or NULL. */
uint64_t halite_faults_waited_us(const struct halite_faults *faults,
                                 const struct halite_error **cause);

/* For any thread: swaps in the pages that faulted since the last call. */
void halite_faults_take_touches(struct halite_faults *faults, struct halite_trace *touches);

#endif
