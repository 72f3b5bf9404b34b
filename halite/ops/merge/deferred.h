/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Deferred deletion. A checkpoint that is deleted while it has clones stays in the record, under
 * another name, and goes with the last of them. So that 'halite serve' sees to that whatever
 * becomes of the command, an item is written before the record:
 *
 *   ROOT/deleted/ID.json   { "version": 1, "uri": LIBVIRT, "service": RUNTIME DIRECTORY,
 *                            "domain": UUID }
 *
 * The record alone says what is deleted. Only the holder of its lock removes an item.
 */
#ifndef HALITE_OPS_MERGE_DEFERRED_H
#define HALITE_OPS_MERGE_DEFERRED_H

#include "halite/ops/history/history.h"

char *deferred_directory(const char *root);
/* The UUID of an item's domain, or NULL. */
char *deferred_find_domain(const char *path);

/* Does not commit. The checkpoint need not be in the catalogue yet. */
bool deferred_delete(const struct history *h, struct halite_checkpoint *checkpoint,
                     struct halite_error *err);

/* Names a checkpoint, which may be a deleted one, and deletes any that had the name. Commits. */
bool deferred_replace(const struct history *h, struct halite_checkpoint *checkpoint,
                      const char *name, struct halite_error *err);

/* Whether a deleted checkpoint has to stay, as it does if libvirt is silent. */
bool deferred_is_needed(const struct history *h, const struct halite_checkpoint *checkpoint);

/* Takes those that need not stay out of the record, and does not commit. Says if there were any. */
bool deferred_drop(struct history *h);

/* After the commit: leaves to the service those that stay, and any space that is not freed. */
void deferred_hand_over(const struct history *h, bool is_freed);

/*
 * All of that at the end of a command, so a failure is only a warning. If the domain is an
 * ephemeral clone that has gone, its files follow its last fork. This reloads the catalogue: of the
 * pointers into that, only h->checkpoint stays valid, or becomes NULL.
 */
void deferred_collect(struct history *h);

#endif
