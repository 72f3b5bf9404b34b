/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The files that are to go when a clone does: those of an ephemeral one, and of any that is still
 * being made. An entry is written before the files that it names, so a command that is killed
 * leaves nothing that the next will not find.
 *
 *   ROOT/clones/UUID.json   { "version": 1, "name": NAME, "files": [PATH...],
 *                             "uri": LIBVIRT, "service": RUNTIME DIRECTORY, "host": HASH,
 *                             "template": ID }
 *
 * An entry may lack any of the last four. The domain's lock keeps others off an entry.
 */
#ifndef HALITE_OPS_HISTORY_CLONE_LIST_H
#define HALITE_OPS_HISTORY_CLONE_LIST_H

#include "halite/ops/history/history.h"

#define CLONE_LIST_SUFFIX ".json"

char *clone_list_directory(const char *root);
/* A file in that. */
char *clone_list_path(virConnect *connection, const char *uuid, const char *suffix);

/* `template` is NULL, or what the overlays are to be recorded with (overlays.h) if they stay. */
bool clone_list_write(virConnect *connection, const char *uuid, const char *name,
                      const GPtrArray *files, const char *template, struct halite_error *err);

/* Writes ROOT/DIRECTORY/UUID.json: `item`, with the version, libvirt and service of an entry. */
bool clone_list_write_item(virConnect *connection, const char *directory, const char *uuid,
                           json_object *item, struct halite_error *err);

/* Has 'halite serve' act on each entry when its clone stops. `waits` is as for service_call(). */
bool clone_list_watch(virConnect *connection, bool waits, struct halite_error *err);
/* For that service: the libvirt that has an entry's clone. NULL unless the entry is for it. */
char *clone_list_find_uri(const char *path);

/* These two need the lock. The first leaves the files to the user; the second removes them. */
void clone_list_forget(virConnect *connection, const char *uuid);
void clone_list_remove_files(virConnect *connection, const char *uuid);

enum clone_entry {
    ENTRY_SETTLED,
    ENTRY_WAITS,           /* For the clone or its forks to stop, or for libvirt. */
    ENTRY_NEEDS_CATALOGUE, /* A fork has left the clone's disks in its catalogue. */
};

/* Acts on the entry if its domain has gone or become persistent. */
enum clone_entry clone_list_settle(virConnect *connection, const char *uuid);
void clone_list_settle_all(virConnect *connection);

/*
 * If the domain is an ephemeral clone: adds the overlays that a fork is about to put on its own
 * disks. A merge may leave it on those alone.
 */
bool clone_list_add_overlays(const struct history *h, const GPtrArray *disks,
                             struct halite_error *err);

/*
 * If the domain is an ephemeral clone that has gone, and so have its forks: lets its catalogue
 * remove its disks once nothing else needs them, and returns true. Does not commit.
 */
bool clone_list_release_disks(const struct history *h);
/* After that: removes its other files, and the entry. */
void clone_list_remove_rest(const struct history *h);

#endif
