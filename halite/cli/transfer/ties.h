/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What a domain's XML asks of its host: files, devices, sockets, programs, labels. libvirt grants
 * all that as root, so XML from elsewhere must not have such ties unless the user accepts them.
 */
#ifndef HALITE_TRANSFER_TIES_H
#define HALITE_TRANSFER_TIES_H

#include "halite/cli/domain/xml.h"

/* Exempts an element, with all in it, or an attribute, that this host has written itself. */
void tie_accept(xmlNode *node);
bool tie_is_accepted(const xmlNode *node);

/* Adds a line for each other tie, unless `lines` has it. */
void ties_list(xmlDoc *doc, GPtrArray *lines);

#endif
