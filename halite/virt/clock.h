/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Sets a guest's clock, which has stood still since its save, to the host's, through its agent. */
#ifndef HALITE_VIRT_CLOCK_H
#define HALITE_VIRT_CLOCK_H

#include "halite/virt/connection.h"

/* Returns once the clock is known to be right, which can take a second. */
bool clock_set(virDomain *domain, struct halite_error *err);

/* How many microseconds it is behind the host's; INT64_MIN if the agent does not say. */
int64_t clock_measure_lag(virDomain *domain);

/*
 * For a guest that has just been resumed, while a client waits for it. If it `waits`, returns once
 * the agent has had time to set it, or libvirt has given up on it. The rest goes on in the
 * background, and a failure is a note.
 */
void clock_set_promptly(virDomain *domain, bool waits);

/* Whether that goes on for any guest. */
bool clock_is_being_set(void);

#endif
