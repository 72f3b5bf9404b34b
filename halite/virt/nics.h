/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The host's side of a running domain's NICs. `nic` is an <interface> of its live XML. */
#ifndef HALITE_VIRT_NICS_H
#define HALITE_VIRT_NICS_H

#include "halite/virt/xml.h"

/*
 * dnsmasq pings an address for 3 s before it offers it, and remembers the outcome. If the NIC is on
 * a network of libvirt's, this sends a DHCPDISCOVER in its name, so that the guest need not wait.
 */
void nic_prepare_lease(xmlNode *nic);

/* Brings its link up, once its bridge forwards what it sends. With STP, that takes seconds. */
bool nic_connect(virDomain *domain, xmlNode *nic, struct halite_error *err);

/* Fails if the guest has not let go of it in time. */
bool nic_unplug(virDomain *domain, xmlNode *nic, unsigned timeout_s, struct halite_error *err);

/* In the slot that it had, with its link up. */
bool nic_plug(virDomain *domain, xmlNode *nic, struct halite_error *err);

#endif
