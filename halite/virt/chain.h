/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A disk's chain of images, and how deep the host's libvirt lets it be. */
#ifndef HALITE_VIRT_CHAIN_H
#define HALITE_VIRT_CHAIN_H

#include "halite/virt/xml.h"

/* Every <disk> of a domain that has a medium. */
#define DISKS_WITH_SOURCE                                                                          \
    "/domain/devices/disk[source/@*[name() != 'index' and name() != 'startupPolicy']]"

/* Any member may be NULL. */
struct layer {
    char *path;     /* Of a local file or device. */
    char *protocol; /* Of an image on the network, such as "rbd". */
    char *format;
    bool is_unread; /* It may have more beneath it, but we may not read it. */
};

/* The path that a <disk> or <backingStore> names, or NULL. Only a volume needs `connection`. */
char *disk_element_path(virConnect *connection, xmlNode *element);

/*
 * The struct layer of a <disk>, from the top. Where the XML leaves off, as that of a domain that is
 * shut off mostly does, the images' own headers go on, as far as they can be read.
 */
GPtrArray *chain_of(virConnect *connection, xmlNode *disk);

/* Fails if an image of the <disk> has data in files that its stamp would not cover. */
bool chain_check_parts(virConnect *connection, xmlNode *disk, struct halite_error *err);

/* Fails if libvirt could not run the <disk>, were it to have `added` more overlays. */
bool chain_check_depth(virConnect *connection, xmlNode *disk, unsigned added,
                       struct halite_error *err);
/* The same for every disk of a domain, as it is. */
bool chain_check_all_depths(virConnect *connection, xmlDoc *doc, struct halite_error *err);

#endif
