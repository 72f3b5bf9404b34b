/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The disks of a checkpoint. Each writable disk is frozen at the instant and is never written
 * again: the running guest, the checkpoint and every restore each get a qcow2 overlay on it.
 */
#ifndef HALITE_VIRT_DISKS_H
#define HALITE_VIRT_DISKS_H

#include "halite/virt/chain.h"

#define WRITABLE_DISKS DISKS_WITH_SOURCE "[not(readonly)]"

struct disk {
    char *target; /* Such as "vda". */
    char *path;   /* Of what is frozen. */
    char *format;
    bool is_block;
    uint64_t capacity_bytes;
    char *digest; /* Of its data, once it is frozen; or NULL. */

    /* Overlays that we made. They are deleted with the disk, unless kept. */
    char *restore_overlay, *live_overlay;
    bool keeps_overlays;
};

/* Hears of overlays when they have names and before they have files. A failure stops the work. */
struct overlay_journal {
    bool (*announce)(void *opaque, const GPtrArray *disks, struct halite_error *err);
    void *opaque;
};

/* An empty array of struct disk, which owns its elements. */
GPtrArray *disks_new(void);
struct disk *disks_add(GPtrArray *disks, const char *target);

/* Fails if a writable disk of the domain, running or not, could not be frozen. */
bool disks_check_freezable(virConnect *connection, xmlDoc *doc, struct halite_error *err);

/*
 * The writable disks of a domain, but for the targets in `skipped`, which ends with NULL or is.
 * Fails if one of them cannot be frozen.
 */
GPtrArray *disks_of_domain(virDomain *domain, xmlDoc *doc, const char *const *skipped,
                           struct halite_error *err);

/* The size of the disk in an image that no guest is writing to. */
bool disk_image_capacity(const char *path, const char *format, uint64_t *bytes,
                         struct halite_error *err);

/* A path in `directory` that nothing has, for an overlay on `path`. */
char *disk_overlay_name(const char *path, const char *directory);
bool disk_has_overlay_name(const char *path);
/* Names the live overlays: in `chosen` if that is set, else beside the disks that are files. */
void disks_name_overlays(GPtrArray *disks, const char *chosen, const char *for_devices);
/* Makes an empty overlay. */
bool disk_make_overlay(const struct disk *disk, const char *path, struct halite_error *err);
/* Makes the live overlays. */
bool disks_make_overlays(const GPtrArray *disks, struct halite_error *err);
void disks_keep_overlays(GPtrArray *disks);

/* Writes back what the host has cached, so that little is left to flush in the pause. */
void disks_flush(const GPtrArray *disks);

/* Moves the domain onto the live overlays, all or none. */
bool disks_freeze(virDomain *domain, xmlDoc *live, const GPtrArray *disks,
                  struct halite_error *err);
/* Whether each disk of `live` is now its overlay, directly on what was to be frozen. */
bool disks_are_frozen(virConnect *connection, xmlDoc *live, const GPtrArray *disks);
/* Undoes a freeze, however far it got. An overlay that may still be in use is kept. */
void disks_thaw(virDomain *domain, GPtrArray *disks, bool were_frozen);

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
void disk_element_cover(xmlNode *element, const struct disk *disk, const char *overlay);

#endif
