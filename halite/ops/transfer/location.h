/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A remote as the user names it: URL, or URL/DOMAIN@NAME, with its key and the host's cache. */
#ifndef HALITE_OPS_TRANSFER_LOCATION_H
#define HALITE_OPS_TRANSFER_LOCATION_H

#include "halite/remote/cache.h"
#include "halite/remote/keys.h"
#include "halite/remote/references.h"

struct location {
    struct halite_transfer transfer;
    struct halite_remote *plain; /* The transfer's, unless there is a key. */
    struct halite_key *key;      /* Or NULL. */
    char *full_name;             /* Or NULL. */
};

/* Whether an operand that could be a file or DOMAIN@NAME is this instead. */
bool location_is_named(const char *text);

/* Returns the URL, and sets *full name, perhaps to NULL. A final slash means that there is none. */
char *location_split(const char *text, char **full_name);

/* `key_file` may be NULL. With `creates`, a directory is made. */
struct location *location_open(const char *text, const char *key_file, bool creates,
                               struct halite_error *err);
struct location *location_open_with_key(const char *url, const struct halite_key *key, bool creates,
                                        struct halite_error *err);
void location_free(struct location *location);
DEFINE_AUTO(location)

/* All its full names. If there are none, it fails for a wrong key. */
GPtrArray *location_list(struct location *location, struct halite_error *err);
/* Those that `wanted` means, which is NULL, a domain or a full name. Fails if there are none. */
GPtrArray *location_choose(struct location *location, const char *wanted, struct halite_error *err);
/* Of the checkpoint that it names, or else of its only one, whose name it then gets. */
struct halite_manifest *location_read_manifest(struct location *location, struct halite_error *err);

/* Fails unless that is still its manifest. A lease or a hold protects only what then is. */
bool location_confirm(struct location *location, const struct halite_manifest *manifest,
                      struct halite_error *err);

/* By $HALITE_CACHE_DIR and $HALITE_CACHE_SIZE. If it admits, its directory is made. */
bool location_find_cache(struct halite_cache *cache, bool may_add, struct halite_error *err);

#endif
