/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Reads and edits the <disk> elements of a domain. */
#ifndef HALITE_VIRT_DISK_ELEMENT_H
#define HALITE_VIRT_DISK_ELEMENT_H

#include "halite/disk/chain.h"
#include "halite/virt/xml.h"

/* Every <disk> of a domain that has a medium. */
#define DISKS_WITH_SOURCE                                                                          \
    "/domain/devices/disk[source/@*[name() != 'index' and name() != 'startupPolicy']]"
#define WRITABLE_DISKS DISKS_WITH_SOURCE "[not(readonly)]"

/* The path that a <disk> or <backingStore> names, or NULL. Only a volume needs `connection`. */
char *disk_element_path(virConnect *connection, xmlNode *element);

/*
 * The chain of a <disk>. Where the XML leaves off, as that of a domain that is shut off mostly
 * does, the images' own headers go on, as far as they can be read.
 */
GPtrArray *disk_element_chain(virConnect *connection, xmlNode *element);
/* Adds only the layers that it lists beneath itself. A slice of a file gets no format. */
void disk_element_add_backing(xmlNode *element, struct halite_disk *disk);

/* The <disk> with this target, or NULL. */
xmlNode *disk_element(xmlDoc *doc, const char *target);
/*
 * Once a disk lists any <backingStore>, AppArmor allows QEMU only those that are listed. So a chain
 * must be listed whole or not at all. The first copies the one that libvirt has found for the live
 * disk, and returns whether there is one. The second leaves libvirt to find it, but only if more
 * may lie beneath what is listed: AppArmor's helper cannot follow a chain to a logical volume.
 */
bool disk_element_list_chain(xmlNode *element, xmlNode *live);
void disk_element_forget_partial_chain(virConnect *connection, xmlNode *element);
/* How many images are listed beneath a <disk> or <backingStore>. */
guint disk_element_listed_depth(xmlNode *element);

/* Makes a <disk> list these struct halite_layer, from the top. Its network base, if any, stays. */
void disk_element_set_chain(xmlNode *element, const GPtrArray *layers);

/* Turns the source of a <disk> into the backing store of `overlay`. */
void disk_element_cover(xmlNode *element, const struct halite_disk *disk, const char *overlay);

#endif
