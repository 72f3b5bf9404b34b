/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What a pushed checkpoint consists of: text in, structs out, and back. docs/internals/remotes.md
 * has it. */
#ifndef HALITE_REMOTE_MANIFEST_H
#define HALITE_REMOTE_MANIFEST_H

#include "halite/catalogue/entries.h"
#include "halite/remote/chunks.h"
#include "halite/text/json.h"

#define HALITE_MAX_TEXT_BYTES (16 * MIB) /* Of a manifest, or of a part that is text. */

enum halite_part_kind {
    HALITE_PART_MEMORY,   /* The checkpoint's image; named by its id, as are the next two. */
    HALITE_PART_ANCESTOR, /* A whole image that it borrows from. */
    HALITE_PART_PARTIAL,  /* What is left of one. */
    HALITE_PART_DISK,     /* Named by its target. */
    HALITE_PART_MEDIUM,   /* A read-only disk; named by its old path, as is the next. */
    HALITE_PART_FILE,     /* A kernel or the like. */
    HALITE_PART_TEXT,     /* Named by its role. */
};

struct halite_part {
    enum halite_part_kind kind;
    char *name;
    struct halite_object object; /* Of a disk or a medium, its map. */
    struct halite_digest digest; /* Only of those. */
    struct halite_object pieces; /* Of an image, the list of their hashes; or of no bytes. */
};

bool halite_part_is_disk(const struct halite_part *part);
/* Whether it is the memory, or an image that that refers to. */
bool halite_part_is_image(const struct halite_part *part);

struct halite_manifest {
    char *domain, *uuid;
    char *host;                           /* Which first pushed it there; or NULL. */
    struct halite_checkpoint *checkpoint; /* Without memory, ancestors, disks and clones. */
    GPtrArray *parts;                     /* Of struct halite_part. */
    struct halite_object object;          /* Its own, if it was read from a remote. */
};

/* Copies what travels of the checkpoint's record. */
struct halite_manifest *halite_manifest_new(const char *domain, const char *uuid,
                                            const struct halite_checkpoint *checkpoint);
void halite_manifest_free(struct halite_manifest *manifest);
DEFINE_AUTO(halite_manifest)
/* An empty array, which frees them. */
GPtrArray *halite_manifests_new(void);

struct halite_part *halite_manifest_add(struct halite_manifest *manifest,
                                        enum halite_part_kind kind, const char *name);
/* The first of that kind, and of that name unless it is NULL; or NULL. */
const struct halite_part *halite_manifest_find(const struct halite_manifest *manifest,
                                               enum halite_part_kind kind, const char *name);

char *halite_manifest_encode(const struct halite_manifest *manifest);
/* Ids, UUIDs and the names of disks and images are then fit to be in a file's name. */
struct halite_manifest *halite_manifest_decode(const char *text, struct halite_error *err);

/* Fetches and decodes. */
struct halite_manifest *halite_manifest_fetch(struct halite_transfer *transfer,
                                              const struct halite_object *object,
                                              struct halite_error *err);

/* A reference names a manifest's object, and says which version of the layout both are in. */
struct halite_reference {
    struct halite_object manifest;
    bool is_indexed; /* The remote had an index when it was written. */
};
char *halite_reference_encode(const struct halite_object *manifest);
bool halite_reference_decode(const char *text, struct halite_reference *reference,
                             struct halite_error *err);

/* How the layout's JSON names an object. */
void halite_object_encode(json_object *entry, const struct halite_object *object);
bool halite_object_decode(json_object *entry, struct halite_object *object);

#endif
