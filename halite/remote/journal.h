/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A push's record of the objects that it puts, kept in the remote until a checkpoint names them. It
 * is what lets a sweep tell the remains of an interrupted push from another program's files.
 */
#ifndef HALITE_REMOTE_JOURNAL_H
#define HALITE_REMOTE_JOURNAL_H

#include "halite/remote/storage/remote-kind.h"

struct halite_journal *halite_journal_new(struct halite_remote *remote);
void halite_journal_free(struct halite_journal *journal);

/* Before a put, from any thread. With a NULL key, it only sees to it that the journal is there. */
bool halite_journal_add(struct halite_journal *journal, const char *key, struct halite_error *err);
/* If it cannot be removed, a sweep does that. */
void halite_journal_close(struct halite_journal *journal);

/* Adds to a set the keys that all journals name, and returns the journals' own. */
GPtrArray *halite_journals_read(struct halite_remote *remote, GHashTable *keys,
                                struct halite_error *err);

#endif
