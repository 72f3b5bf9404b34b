/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Starts a parked guest, and gives it back its place on its bridges. */
#ifndef HALITE_SERVICE_WAKE_H
#define HALITE_SERVICE_WAKE_H

#include "halite/service/guest.h"

/*
 * Waits for libvirt, for other commands and for memory, but not for ever. On failure the guest
 * stays as it was, and the record says why. `wanted_us` is when `cause` came.
 */
bool guest_wake(struct guest *g, const char *cause, int64_t wanted_us, struct halite_error *err);

/*
 * Brings a record that says "saving" or "parked" up to date with what libvirt and others have done.
 * Fails if libvirt does not answer.
 */
bool guest_look(struct guest *g, struct halite_error *err);

/* Sees to what is left to do after either: the ports, the queue and the image. */
void guest_finish_waking(struct guest *g);

#endif
