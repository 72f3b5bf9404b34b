/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The domains that need a checkpoint's own files: its clones, and the domain's next boot. */
#ifndef HALITE_OPS_HISTORY_DEPENDENTS_H
#define HALITE_OPS_HISTORY_DEPENDENTS_H

#include "halite/ops/history/history.h"

/* These fail, with a message for a delete, if there may be such a domain. */
bool dependents_check_clones(const struct history *h, const struct halite_checkpoint *checkpoint,
                             struct halite_error *err);
bool dependents_check_definition(const struct history *h,
                                 const struct halite_checkpoint *checkpoint,
                                 struct halite_error *err);

/*
 * Those of the system's libvirt and of the user's session, as struct save_file, but for the domains
 * that the optional `skipped` names. This goes by the files, since libvirt does not know a domain
 * whose definition it has failed to load, or another connection's.
 */
GPtrArray *dependents_list_managed_saves(GHashTable *skipped, struct halite_error *err);

/* Whether any domain may use the checkpoint's copy of a read-only disk, as a clone's clone does. */
bool dependents_use_files(const struct history *h, const struct halite_checkpoint *checkpoint);

/* libvirt forgets a transient clone that has been saved, so this goes by the overlays on record. */
bool dependents_have_saved_clone(const struct history *h,
                                 const struct halite_checkpoint *checkpoint);

/*
 * Fails while a clone that may have a small managed save still has its disk. Such a save can be
 * anywhere, and only the disk's removal proves that no guest will go on from it.
 */
bool dependents_check_overlays(const struct history *h, const struct halite_checkpoint *checkpoint,
                               struct halite_error *err);

/* The clones that libvirt knows, as virDomain, oldest first. */
GPtrArray *dependents_list_clones(const struct history *h,
                                  const struct halite_checkpoint *checkpoint);

/* For a clone's XML: DOMAIN@NAME of its template now, or else what it was made from. Or NULL. */
char *dependents_find_template(virConnect *connection, xmlDoc *doc);

#endif
