/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Takes a running guest's place on its bridges, and saves it. */
#ifndef HALITE_SERVICE_PARK_H
#define HALITE_SERVICE_PARK_H

#include "halite/service/guest.h"

/*
 * Unless it `is_forced`, any sign of work cancels it. After a failure the record may say "saving";
 * guest_look() then finds out what has become of the guest.
 */
bool guest_park(struct guest *g, bool is_forced, struct halite_error *err);

/* For a running guest with a policy: samples its activity, and parks it if the time has come. */
void guest_park_if_idle(struct guest *g);
/* How often that wants to be called. */
int guest_sample_interval_ms(const struct guest *g);

#endif
