/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Finds a domain's catalogue by what the user typed, and takes turns with other commands. */
#ifndef HALITE_OPS_HISTORY_OPEN_H
#define HALITE_OPS_HISTORY_OPEN_H

#include "halite/ops/history/history.h"

/* Whether an operand is DOMAIN@NAME, rather than a file. */
bool history_is_reference(const char *operand);

/*
 * Opens DOMAIN or DOMAIN@NAME. DOMAIN is whatever virsh takes, or the last name or the UUID of a
 * domain that libvirt no longer knows. These wait for other commands, and HALITE_CHANGE first
 * finishes or undoes what a killed one has left.
 */
struct history *history_open(const char *uri, const char *reference, enum halite_access access,
                             struct halite_error *err);
/* The same where the text can only be a domain, though it may have an '@'. */
struct history *history_open_domain(const char *uri, const char *domain, enum halite_access access,
                                    struct halite_error *err);
/* `name` is recorded if libvirt does not know the domain. It may be NULL. */
struct history *history_open_uuid(virConnect *connection, const char *uuid, const char *name,
                                  enum halite_access access, struct halite_error *err);

/* Fails if the domain has no checkpoint of this name. */
struct halite_checkpoint *history_find(const struct history *h, const char *name,
                                       struct halite_error *err);

/*
 * For a command on a save file or a checkpoint file: opens for a change, and does not wait. Files
 * are also for users who cannot make a catalogue. They get a temporary one, for the job's intent.
 */
struct history *history_open_for_file(virConnect *connection, const char *uuid, const char *name,
                                      struct halite_error *err);

/* After a change, this also removes what was not committed. */
void history_free(struct history *h);
DEFINE_AUTO(history)

#endif
