/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What a domain's XML asks of its host: files, devices, sockets, programs, labels. libvirt grants
 * all that as root, so XML from elsewhere must not ask for any unless the user accepts
 * them.
 */
#ifndef HALITE_VIRT_HOST_RESOURCES_H
#define HALITE_VIRT_HOST_RESOURCES_H

#include "halite/virt/xml.h"

/* Exempts an element, with all in it, or an attribute, that this host has written itself. */
void host_resource_accept(xmlNode *node);
bool host_resource_is_accepted(const xmlNode *node);

/* Adds a line for each of the others, unless `lines` has it. */
void host_resources_list(xmlDoc *doc, GPtrArray *lines);

#endif
