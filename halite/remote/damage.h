/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Which of a remote's objects and chunks are known to be damaged, or to be intact. */
#ifndef HALITE_REMOTE_DAMAGE_H
#define HALITE_REMOTE_DAMAGE_H

#include "halite/remote/storage/remote-kind.h"

/*
 * Notes, kept in the remote, of those that a reader has found damaged there. Neither says whether
 * it worked: many readers may not write, and a stale note costs one upload.
 */
void halite_damage_note(struct halite_remote *remote, const char *key);
void halite_damage_forget(struct halite_remote *remote, const char *key);

/* The set of their keys. */
GHashTable *halite_damage_list(struct halite_remote *remote, struct halite_error *err);

enum halite_finding {
    HALITE_FOUND_DAMAGED,
    HALITE_FOUND_INTACT,
    HALITE_FINDING_KINDS
};

/* What one command has found, for any of its threads. A key that has been mended has both. */
struct halite_findings {
    GMutex mutex;
    GHashTable *keys[HALITE_FINDING_KINDS];
};

/* Takes the result of halite_damage_list(), or NULL. */
void halite_findings_init(struct halite_findings *findings, GHashTable *damaged);
void halite_findings_clear(struct halite_findings *findings);

void halite_findings_add(struct halite_findings *findings, enum halite_finding kind,
                         const char *key);
bool halite_findings_have(struct halite_findings *findings, enum halite_finding kind,
                          const char *key);

#endif
