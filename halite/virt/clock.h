/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Sets the clock of a guest that has just been woken, while a client waits for it. */
#ifndef HALITE_VIRT_CLOCK_H
#define HALITE_VIRT_CLOCK_H

#include "halite/virt/connection.h"

/*
 * If it `waits`, returns once the agent has had time to set it, or after 3 s if the agent is
 * silent. The rest goes on in the background, and a failure is a note.
 */
void clock_set_promptly(virDomain *domain, bool waits);

/* Whether that goes on for any guest. It puts a setting of the domain back at its end. */
bool clock_is_being_set(void);

#endif
