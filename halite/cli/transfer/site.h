/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A remote as the user names it: URL, or URL/DOMAIN@NAME, with its key and the host's cache. */
#ifndef HALITE_TRANSFER_SITE_H
#define HALITE_TRANSFER_SITE_H

#include "halite/store/transfer/cache.h"
#include "halite/store/transfer/keys.h"
#include "halite/store/transfer/references.h"

struct site {
    struct halite_transfer transfer;
    struct halite_remote *plain; /* The transfer's, unless there is a key. */
    struct halite_key *key;      /* Or NULL. */
    char *label;                 /* Or NULL. */
};

/* Whether an operand that could be a file or DOMAIN@NAME is this instead. */
bool site_is_named(const char *text);

/* Returns the URL, and sets *label, perhaps to NULL. A final slash means that there is none. */
char *site_split(const char *text, char **label);

/* `key_file` may be NULL. With `creates`, a directory is made. */
struct site *site_open(const char *text, const char *key_file, bool creates,
                       struct halite_error *err);
struct site *site_open_with_key(const char *url, const struct halite_key *key, bool creates,
                                struct halite_error *err);
void site_free(struct site *site);
DEFINE_AUTO(site)

/* All its labels. If there are none, it fails for a wrong key. */
GPtrArray *site_list(struct site *site, struct halite_error *err);
/* Those that `wanted` means, which is NULL, a domain or a label. Fails if there are none. */
GPtrArray *site_choose(struct site *site, const char *wanted, struct halite_error *err);
/* Gives it a label if it has none, and only one checkpoint. */
bool site_settle_label(struct site *site, struct halite_error *err);
/* Of that checkpoint. */
struct halite_manifest *site_read_manifest(struct site *site, struct halite_error *err);

/* By $HALITE_CACHE_DIR and $HALITE_CACHE_SIZE. If it admits, its directory is made. */
bool site_find_cache(struct halite_cache *cache, bool admits, struct halite_error *err);

#endif
