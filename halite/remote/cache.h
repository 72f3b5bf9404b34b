/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A directory of sparse files, shared by all processes, whose full sizes stay within a bound. What
 * is in them is their users' business: none of it is synced, so they must check it.
 */
#ifndef HALITE_REMOTE_CACHE_H
#define HALITE_REMOTE_CACHE_H

#include "halite/base/glib.h"

struct halite_cache {
    const char *directory;
    uint64_t max_bytes;
    bool may_add; /* Whether files may be added. */
};

/*
 * Returns a file of that size, which is not evicted while it is open; or -1 if there is none, or no
 * room for it, or if others can write to the directory. To make room, those that were opened
 * longest ago go. `name` is a hash, a dash and a number.
 */
int halite_cache_open(const struct halite_cache *cache, const char *name, uint64_t bytes);
/* Whoever has it open keeps it until then. */
void halite_cache_evict(const struct halite_cache *cache, const char *name);

/* Removes the files from before caches were encrypted, which may hold a remote's secrets. */
void halite_cache_purge(const struct halite_cache *cache);

#endif
