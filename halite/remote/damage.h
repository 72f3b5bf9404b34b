/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Notes, kept in a remote, of the objects and chunks that a reader has found damaged there. */
#ifndef HALITE_REMOTE_DAMAGE_H
#define HALITE_REMOTE_DAMAGE_H

#include "halite/remote/storage/remote-kind.h"

/* Neither says whether it worked: many readers may not write, and a stale note costs one upload. */
void halite_damage_note(struct halite_remote *remote, const char *key);
void halite_damage_forget(struct halite_remote *remote, const char *key);

/* The set of their keys. */
GHashTable *halite_damage_list(struct halite_remote *remote, struct halite_error *err);

#endif
