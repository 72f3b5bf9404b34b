/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Checks that Halite can follow a disk's chain, and that the host's libvirt can run it. */
#ifndef HALITE_VIRT_CHAIN_H
#define HALITE_VIRT_CHAIN_H

#include "halite/virt/disk-element.h"

/* Fails if an image of the <disk> has data in files that its stamp would not cover. */
bool chain_check_parts(virConnect *connection, xmlNode *disk, struct halite_error *err);

/* Fails if libvirt could not run the <disk>, were it to have `added` more overlays. */
bool chain_check_depth(virConnect *connection, xmlNode *disk, unsigned added,
                       struct halite_error *err);
/* The same for every disk of a domain, as it is. */
bool chain_check_all_depths(virConnect *connection, xmlDoc *doc, struct halite_error *err);

#endif
