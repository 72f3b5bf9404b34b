/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The host's side of a running domain's NICs. `nic` is an <interface> of its live XML. */
#ifndef HALITE_VIRT_NICS_H
#define HALITE_VIRT_NICS_H

#include "halite/net/reservation.h"
#include "halite/virt/xml.h"

/*
 * Spares a new NIC on one of libvirt's own networks the waits for STP and for dnsmasq, where it
 * can. Returns the address that it has chosen for the NIC, or NULL.
 */
struct reservation *nic_prepare(virDomain *domain, xmlNode *nic);

/* Brings its link up, once its bridge forwards what it sends. With STP, that takes seconds. */
bool nic_connect(virDomain *domain, xmlNode *nic, struct halite_error *err);

/* Fails if the guest has not let go of it in time. */
bool nic_unplug(virDomain *domain, xmlNode *nic, unsigned timeout_s, struct halite_error *err);

/* In the slot that it had, with its link up. */
bool nic_plug(virDomain *domain, xmlNode *nic, struct halite_error *err);

#endif
