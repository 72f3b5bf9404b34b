/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The memory images of a catalogue. Each may borrow blocks from others in memory/. The file of a
 * deleted checkpoint stays for as long as others need any, and shrinks to those.
 */
#ifndef HALITE_CATALOGUE_MEMORY_H
#define HALITE_CATALOGUE_MEMORY_H

#include "halite/catalogue/catalogue.h"

/* The path of the image that the domain's memory is most likely to resemble; or NULL. */
char *memory_parent(const struct halite_catalogue *catalogue);
/* That of the newest checkpoint that has memory, among the deleted ones or the others; or NULL. */
char *memory_newest(const struct halite_catalogue *catalogue, bool is_deleted);

/*
 * Makes a new file in memory/ the checkpoint's own: renames it after its image, and records the
 * files that it borrows from, which must be there, and syncs those.
 */
bool memory_enter(const struct halite_catalogue *catalogue, struct halite_checkpoint *checkpoint,
                  const char *path, struct halite_error *err);

/* Frees what only deleted checkpoints needed. Commit first. */
bool memory_free_unused(struct halite_catalogue *catalogue, struct halite_error *err);

/* Which image borrows from which. Good for as long as the catalogue does not change. */
struct memory_files *memory_files_new(const struct halite_catalogue *catalogue);
void memory_files_free(struct memory_files *files);
DEFINE_AUTO(memory_files)

/* About what deleting the checkpoint would free. */
uint64_t memory_freed_bytes(const struct memory_files *files,
                            const struct halite_checkpoint *checkpoint);

/*
 * For a clone that has no such image yet: links its template's, with that one's ancestors, into
 * memory/ and returns its path. Else NULL. Links that no checkpoint comes to need are swept.
 * The template is the checkpoint `id` of the domain `uuid`; either may be NULL.
 */
char *memory_inherit(const struct halite_catalogue *catalogue, const char *uuid, const char *id);

#endif
