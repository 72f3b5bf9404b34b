/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Whether a push may build on what a remote has already. Any thread may ask. */
#ifndef HALITE_REMOTE_REUSE_H
#define HALITE_REMOTE_REUSE_H

#include "halite/remote/storage/remote-kind.h"

/* Whatever a domain's pushes keep using is read again within this many of them. */
#define HALITE_ROTATION_PUSHES 32
/* An object up to this size is read again by every push. */
#define HALITE_SMALL_BYTES MIB

struct halite_reuse_policy {
    uint64_t push_count;        /* How many pushes of this domain there have been. */
    int64_t last_push_s;        /* What has been written since is suspect. 0 if there was none. */
    struct halite_stored fresh; /* Of something that has just been put. */
};

struct halite_reuse *halite_reuse_new(struct halite_remote *remote,
                                      struct halite_reuse_policy policy);
void halite_reuse_free(struct halite_reuse *reuse);

struct halite_reusable {
    const char *key;
    uint64_t bytes;                  /* Of its content. */
    bool is_packed;                  /* Then its stored size is not known. */
    bool (*is_intact)(void *opaque); /* Reads all of it. */
    void *opaque;
};

/* If so, it will last as long as if it had been put now. The answer holds for the whole push. */
bool halite_reuse_allows(struct halite_reuse *reuse, const struct halite_reusable *value);
/* It has been found damaged. */
void halite_reuse_mark_damaged(struct halite_reuse *reuse, const char *key);
/* It has been put. */
void halite_reuse_mark_sent(struct halite_reuse *reuse, const char *key);

/* Whether the remote's own rules will expire or archive it sooner than what is put now. */
bool halite_reuse_is_aging(const struct halite_reuse *reuse, const struct halite_stored *stored);

#endif
