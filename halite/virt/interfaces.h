/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The host's side of a domain's NICs: their bridges, leases and filters. */
#ifndef HALITE_VIRT_INTERFACES_H
#define HALITE_VIRT_INTERFACES_H

#include "halite/net/packet.h"
#include "halite/virt/xml.h"

#define CONNECTED_INTERFACES "/domain/devices/interface[not(link/@state = 'down')]"

/* Fails unless the domain has such interfaces, and each is of a type that a bridge can be behind.
 */
bool interfaces_check_bridged(xmlDoc *doc, struct halite_error *err);

/* The latest IPv4 lease of an <interface> on a libvirt network. Adds all its leases to the set. */
struct dhcp_lease interface_find_lease(virConnect *connection, xmlNode *interface,
                                       struct ip_set *addresses);

/*
 * The XML that binds the nwfilter of an <interface> to another port; NULL if it has none. Where
 * libvirt was left to learn the guest's address, it is given the first of `addresses`.
 */
char *interface_describe_filter(virDomain *domain, xmlNode *interface, const char *port,
                                const struct ip_set *addresses);
/* It replaces any binding that the port has. */
bool filter_bind(virConnect *connection, const char *port, const char *xml,
                 struct halite_error *err);
void filter_unbind(virConnect *connection, const char *port);

#endif
