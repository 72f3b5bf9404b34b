/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A place that checkpoints are pushed to: byte strings under keys such as "objects/ab/abcd", with
 * no more than an object store offers. Any thread may make any call. Nothing that it gives is
 * trusted.
 */
#ifndef HALITE_TRANSFER_REMOTE_KIND_H
#define HALITE_TRANSFER_REMOTE_KIND_H

#include "halite/store/entries.h"

/* What is to be put. Parts may be read in any order, and more than once. */
struct halite_body {
    uint64_t bytes;
    bool (*read)(void *opaque, void *buffer, size_t length, uint64_t offset,
                 struct halite_error *err);
    void *opaque;
};

struct halite_remote {
    char *url;

    /* Gives its size. If there is no such key, this and `get` fail with os_errno ENOENT. */
    bool (*has)(struct halite_remote *remote, const char *key, uint64_t *bytes,
                struct halite_error *err);
    /* Adds or replaces it: whole or not at all, and durable on return. */
    bool (*put)(struct halite_remote *remote, const char *key, const struct halite_body *body,
                struct halite_error *err);
    /* Reads a range, and says how much of it there was. */
    bool (*get)(struct halite_remote *remote, const char *key, void *buffer, size_t length,
                uint64_t offset, size_t *done, struct halite_error *err);
    /* The last components of the keys directly under `folder`, in any order. */
    GPtrArray *(*list)(struct halite_remote *remote, const char *folder, struct halite_error *err);
    /* Succeeds if it was not there. */
    bool (*remove)(struct halite_remote *remote, const char *key, struct halite_error *err);
    void (*free)(struct halite_remote *remote);
};

#endif
