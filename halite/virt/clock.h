/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A restored guest's clock, which has stood still since the save. */
#ifndef HALITE_VIRT_CLOCK_H
#define HALITE_VIRT_CLOCK_H

#include "halite/virt/xml.h"

/* Whether the domain has a channel for QEMU's guest agent, which is what can set the clock. */
bool clock_has_agent(xmlDoc *doc);

/* Sets the guest's clock to the host's. */
bool clock_set(virDomain *domain, struct halite_error *err);

#endif
