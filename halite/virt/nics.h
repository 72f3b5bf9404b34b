/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Gives a guest the MACs of its XML. It reads a NIC's address only when that is plugged, so each is
 * taken out, with its link still down, and put back.
 */
#ifndef HALITE_VIRT_NICS_H
#define HALITE_VIRT_NICS_H

#include "halite/virt/xml.h"

/* `nic` is an <interface> of the running domain. Fails if the guest has not let go of it in time.
 */
bool nic_unplug(virDomain *domain, xmlNode *nic, unsigned timeout_s, struct halite_error *err);

/* In the slot that it had, with its link up. */
bool nic_plug(virDomain *domain, xmlNode *nic, struct halite_error *err);

#endif
