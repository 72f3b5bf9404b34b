/*
 * A guest whose RAM is a private mapping of a template
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_CLONE_H
#define QEMU_MIGRATION_HALITE_CLONE_H

#include <restore-daemon/client/saved-clone.h>

/* Whether such a mapping would keep all that was asked of guest RAM. */
bool qemu_halite_clone_can_share(Error **errp);

/* @client has just mapped its template over @ram.  Takes it, for good. */
void qemu_halite_clone_begin(struct halite_template_client *client,
                             struct halite_ram ram);

/* From now on a managed save may refer to the template, if RAM is of one. */
void qemu_halite_clone_set_key(const struct halite_id *key);

/*
 * Fills in @parent if the migration that begins is a managed save that need
 * hold only what differs from the template.  Call it without the BQL.
 */
bool qemu_halite_clone_get_parent(const struct halite_verify_observer *observer,
                                  struct halite_parent *parent);

/* Whether @fd is at such a save, and libvirt is starting the domain from it. */
bool qemu_halite_clone_is_managed_save(int fd);

/* As qemu_halite_discard(), for RAM that is of the template. */
bool qemu_halite_clone_discard(uint8_t *host, size_t length);

/* Say so in @mapping, if it is of the template. */
void qemu_halite_clone_describe(struct halite_mapping *mapping);

#endif
