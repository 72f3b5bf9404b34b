/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A place that checkpoints are pushed to: byte strings under keys such as "objects/ab/abcd", with
 * no more than an object store offers. Any thread may make any call. Nothing that it gives is
 * trusted.
 */
#ifndef HALITE_REMOTE_STORAGE_REMOTE_KIND_H
#define HALITE_REMOTE_STORAGE_REMOTE_KIND_H

#include <stdatomic.h>

#include "halite/base/glib.h"

#define HALITE_HASH_BYTES 32

/* What is to be put. Parts may be read in any order, by several threads, and more than once. */
struct halite_body {
    uint64_t bytes;
    bool (*read)(void *opaque, void *buffer, size_t length, uint64_t offset,
                 struct halite_error *err);
    void *opaque;
    _Atomic uint64_t *resumed_bytes; /* Counts what an earlier put had sent. May be NULL. */
};

/* Times are by the remote's clock, and 0 if it does not say. */
struct halite_stored {
    uint64_t bytes;
    int64_t written_s;
    int64_t expires_s; /* When a rule of the remote's own will remove it. */
    bool is_archived;  /* It cannot be read as it is. */
};

/* The bytes are borrowed. */
struct halite_body halite_body_of(const void *bytes, size_t length);

struct halite_listed {
    uint64_t bytes;
    int64_t written_s; /* By the remote's clock; 0 if it does not say. */
    char name[];       /* What follows the folder in its key. */
};

struct halite_remote {
    char *url;

    /* If there is no such key, this and `get` fail with os_errno ENOENT. */
    bool (*has)(struct halite_remote *remote, const char *key, struct halite_stored *stored,
                struct halite_error *err);
    /* Adds or replaces it: whole or not at all, and durable on return. */
    bool (*put)(struct halite_remote *remote, const char *key, const struct halite_body *body,
                struct halite_error *err);
    /* Reads a range, which is not empty, and says how much of it there was. */
    bool (*get)(struct halite_remote *remote, const char *key, void *buffer, size_t length,
                uint64_t offset, size_t *done, struct halite_error *err);
    /* A struct halite_listed for each key under `folder`, at least two levels deep, in any order.
     */
    GPtrArray *(*list)(struct halite_remote *remote, const char *folder, struct halite_error *err);
    /* Succeeds if it was not there. */
    bool (*remove)(struct halite_remote *remote, const char *key, struct halite_error *err);
    void (*free)(struct halite_remote *remote);
    /* Removes what interrupted puts have left under `folder`, none of which may be under way. Where
     * that does not show who left it, it is only done for this set of keys. */
    bool (*abort_puts)(struct halite_remote *remote, const char *folder, GHashTable *keys,
                       struct halite_error *err);
    /* Turns a hash of content into the one for its key. NULL if they are the same. */
    void (*hash_name)(struct halite_remote *remote, uint8_t hash[HALITE_HASH_BYTES]);

    unsigned width;     /* How many calls are worth making at once. */
    bool is_on_network; /* Whether what is read from it is worth caching. */

    /* These two are NULL if nothing there ages. */
    /* Whether it is known to have a rule that archives values, which gives no notice of that. Only
     * the outermost remote says. */
    bool (*archives)(struct halite_remote *remote);
    /* Makes a value new in the eyes of such rules, without moving it. If it fails, put it again. */
    bool (*renew)(struct halite_remote *remote, const char *key, struct halite_error *err);

    /* These two are NULL unless it is encrypted. */
    struct halite_remote *outer;
    /* Encrypts or decrypts part of a local file, whose name must fix its content. */
    void (*crypt_file)(struct halite_remote *remote, const char *name, uint8_t *bytes,
                       size_t length, uint64_t offset);

    /* A removal got no answer, and may yet take effect. Only the outermost remote says. */
    atomic_bool has_unanswered_removal;
};

void halite_remote_free(struct halite_remote *remote);
DEFINE_AUTO(halite_remote)

static inline bool halite_remote_has(struct halite_remote *remote, const char *key,
                                     struct halite_error *err)
{
    return remote->has(remote, key, &(struct halite_stored){ 0 }, err);
}

bool halite_remote_put_bytes(struct halite_remote *remote, const char *key, const void *bytes,
                             size_t length, struct halite_error *err);

/* Its start, and a NUL; for g_free(). */
char *halite_remote_get_text(struct halite_remote *remote, const char *key, size_t max_bytes,
                             struct halite_error *err);
/* Only the names that match this regular expression, whole. Others are not ours. */
GPtrArray *halite_remote_list_matching(struct halite_remote *remote, const char *folder,
                                       const char *pattern, struct halite_error *err);
struct halite_remote *halite_remote_outermost(struct halite_remote *remote);

/* Whether a read failed over what is stored, or is not, so that trying again would not help. */
bool halite_is_lost(const struct halite_error *err);

bool halite_is_url(const char *text);

void halite_listing_add(GPtrArray *listing, const char *name, uint64_t bytes, int64_t written_s);

/* With `creates`, a directory is made, but not its parent: a missing one is likely a missing mount.
 */
typedef struct halite_remote *halite_remote_open_fn(const char *url, bool creates,
                                                    struct halite_error *err);

/* A path, or a file:// URL. */
halite_remote_open_fn halite_directory_open;

/* It makes no request, and never a bucket. */
#define HALITE_S3_SCHEME "s3://"
halite_remote_open_fn halite_bucket_open;

#endif
