/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A remote's own list of its checkpoints, and of those that have been deleted but not yet swept.
 * It shows that this is a remote, and that a listing of the references is complete. Readers of
 * checkpoints need none of it. References change only under its lock.
 */
#ifndef HALITE_REMOTE_INDEX_H
#define HALITE_REMOTE_INDEX_H

#include "halite/remote/references.h"

#define HALITE_INDEX "halite-index.json"

struct halite_index_entry {
    struct halite_object manifest; /* Of no bytes if its reference could never be read. */
    int64_t expires_s;             /* When the remote's own rule removes the reference, or 0. */
};

struct halite_index {
    struct halite_transfer *transfer;
    struct halite_lock *lock; /* NULL if it is only read. */
    GHashTable *entries;      /* By full name. Every reference has one. */
    GHashTable *referenced;   /* The full names that have a reference. */
    GArray *deleted;          /* Of struct halite_object: manifests. */
    GHashTable *push_counts;  /* By "DOMAIN/HOST", how many pushes there have been. */
    bool is_stored;           /* Rather than made from what else is there. */
    bool is_lost;             /* It is not, though a reference says that it was. */
    bool is_identified;       /* Something shows that Halite has pushed to this place. */
};

/* With `locks`, it takes the lock and can be saved. */
struct halite_index *halite_index_open(struct halite_transfer *transfer, bool locks,
                                       struct halite_error *err);
void halite_index_free(struct halite_index *index);
DEFINE_AUTO(halite_index)

bool halite_index_save(struct halite_index *index, struct halite_error *err);

/* Fails if it is lost, or if a checkpoint's reference is missing, as in an unfinished copy. */
bool halite_index_check_complete(const struct halite_index *index, struct halite_error *err);
/* Only the first. */
bool halite_index_check_found(const struct halite_index *index, struct halite_error *err);

void halite_index_add(struct halite_index *index, const char *full_name,
                      struct halite_index_entry entry);
/* Counts a checkpoint among the deleted. Save, and only then remove or replace its reference. */
void halite_index_mark_deleted(struct halite_index *index, const char *full_name);

uint64_t halite_index_push_count(const struct halite_index *index, const char *domain,
                                 const char *host);
void halite_index_count_push(struct halite_index *index, const char *domain, const char *host);

/*
 * Pushes keep a file of zeros in a directory, so that a delete can still write the index on a full
 * disk. This makes it as large as the index now needs, and returns whether there was room for that.
 */
bool halite_spare_space_keep(struct halite_remote *remote);
/* Gives it up, unless there is as much room again. */
void halite_spare_space_release(struct halite_remote *remote);
bool halite_spare_space_remove(struct halite_remote *remote, struct halite_error *err);

#endif
