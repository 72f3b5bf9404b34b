/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Images that share memory, as files in one directory. An ancestor's file is an image, bare or
 * behind libvirt's header, or a partial image: just the blocks that others borrow from a deleted
 * image.
 */
#ifndef HALITE_LINEAGE_H
#define HALITE_LINEAGE_H

#include "halite/read/reader.h"

struct halite_kinship {
    struct halite_id id;
    bool is_partial; /* Which has no ancestors. */
    struct halite_id ancestors[HALITE_MAX_ANCESTORS];
    uint32_t ancestor_count;
};

/* Needs no file but this one. Errors here name their file. */
bool halite_lineage_read(const char *path, struct halite_kinship *kinship,
                         struct halite_error *err);

/*
 * The path of a file that has all that `user` borrows from one of its ancestors; the caller frees
 * it. Names with the ancestor's id in them are tried first. If there is none, os_errno is ENOENT.
 */
char *halite_lineage_find(const char *directory, const struct halite_reader *user,
                          uint32_t ancestor, struct halite_error *err);

/* Attaches the ancestors of the image in `path`, if it has any, from the directory of that file. */
bool halite_lineage_attach(struct halite_reader *reader, const char *path,
                           struct halite_error *err);

/* What one image borrows. It keeps no file open, so that each of many need be read only once. */
struct halite_borrower *halite_borrower_read(const char *path, struct halite_error *err);
void halite_borrower_free(struct halite_borrower *borrower);

/*
 * Frees what the users do not borrow from `path`: removes the file, or replaces it by a partial
 * image in one step. Whoever has it open keeps the old one. A partial image is left alone unless
 * that would free a sixteenth. `freed_bytes` may be NULL. In a dry run, `path` itself may be among
 * the users.
 */
bool halite_lineage_retire(const char *path, struct halite_borrower *const *users,
                           size_t user_count, uint64_t *freed_bytes, bool dry_run,
                           struct halite_error *err);

#endif
