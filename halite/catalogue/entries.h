/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What a catalogue records, in memory. All strings are GLib's, and owned. */
#ifndef HALITE_CATALOGUE_ENTRIES_H
#define HALITE_CATALOGUE_ENTRIES_H

#include "halite/disk/model.h"
#include "halite/job/runner.h"

struct halite_checkpoint {
    char *id; /* Never changes, and is fit for a file's name. */
    char *name;
    char *description; /* Or NULL. */
    char *parent;      /* The id of the checkpoint that the domain came from, or NULL. */
    uint64_t created_us;
    bool was_running;     /* Rather than paused; or without memory, rather than shut off. */
    char *memory;         /* A file in memory/, or NULL if it has only disks. */
    GPtrArray *ancestors; /* The other files in memory/ that hold pages of it. */
    GPtrArray *disks;     /* Of struct halite_disk. */
    GPtrArray *left_out;  /* Targets of the disks that a restore leaves as they are. */
    GPtrArray *clones;    /* UUIDs of the domains that keep it from being deleted. */
    bool is_deleted;      /* It is kept only for those, and is nothing's parent. */
};

/* A layer that the catalogue may change. It never writes or deletes any other. */
struct halite_claim {
    char *path;
    bool is_original; /* The domain had it before: it may be merged into, but is never deleted. */
    char *source;     /* Then the <disk> that named it, if that was by more than its path. */
    char *target;     /* Set while a guest may be writing to it, which keeps it. */
    bool is_detached; /* That disk has since been another's. */
};

/* A file outside the catalogue that needs a layer, and all beneath it, as they are. */
struct halite_hold {
    char *file, *layer;
};

struct halite_catalogue {
    char *directory, *uuid;
    char *domain;  /* Its name when last seen. */
    char *current; /* The id of the checkpoint that the domain's state is based on, or NULL. */
    GPtrArray *checkpoints; /* Of struct halite_checkpoint, oldest first. */
    GPtrArray *claims;      /* Of struct halite_claim. */
    GPtrArray *holds;       /* Of struct halite_hold. */
    struct halite_intent intent;
    int lock_fd;
};

/* Makes the record empty; frees it. Neither touches the directory, the UUID or the lock. */
void halite_catalogue_reset(struct halite_catalogue *catalogue);
void halite_catalogue_clear(struct halite_catalogue *catalogue);

/* These give NULL if there is none. */
struct halite_checkpoint *halite_catalogue_named(const struct halite_catalogue *catalogue,
                                                 const char *name);
struct halite_checkpoint *halite_catalogue_find(const struct halite_catalogue *catalogue,
                                                const char *id);
struct halite_claim *halite_catalogue_claim_of(const struct halite_catalogue *catalogue,
                                               const char *path);

/* Those of all its checkpoints, oldest first. The array does not own them. */
GPtrArray *halite_catalogue_disks(const struct halite_catalogue *catalogue);

/* Fails unless a new checkpoint can have this name. */
bool halite_catalogue_check_name(const struct halite_catalogue *catalogue, const char *name,
                                 struct halite_error *err);

/* Takes the checkpoint over, and puts it in its place by date. */
void halite_catalogue_add(struct halite_catalogue *catalogue, struct halite_checkpoint *checkpoint);
/* Frees it, and gives its children to its parent. Its files go when nothing else needs them. */
void halite_catalogue_remove(struct halite_catalogue *catalogue,
                             struct halite_checkpoint *checkpoint);

/* Frees its name instead, and gives its children to its parent. */
void halite_catalogue_mark_deleted(struct halite_catalogue *catalogue,
                                   struct halite_checkpoint *checkpoint);

/* Claim a layer, and commit that, before making its file. Returns the claim that it has. */
struct halite_claim *halite_catalogue_claim(struct halite_catalogue *catalogue, const char *path);
/* For the top of a disk. One that the catalogue has not made is an original. */
void halite_catalogue_claim_top(struct halite_catalogue *catalogue, const char *path,
                                const char *target);
void halite_catalogue_hold(struct halite_catalogue *catalogue, const char *file, const char *layer);

/* With a fresh id, the present time and empty arrays. */
struct halite_checkpoint *halite_checkpoint_new(const char *name);
struct halite_disk *halite_checkpoint_add_disk(struct halite_checkpoint *checkpoint,
                                               const char *target, uint64_t capacity_bytes);
void halite_checkpoint_free(struct halite_checkpoint *checkpoint);
DEFINE_AUTO(halite_checkpoint)

#endif
