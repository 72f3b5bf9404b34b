/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A hold keeps sweeps from removing a disk that some host is still fetching. Unlike a lease it
 * never expires, since a guest's writes lie on that disk however long its host is away.
 */
#ifndef HALITE_REMOTE_HOLDS_H
#define HALITE_REMOTE_HOLDS_H

#include "halite/remote/objects.h"

/* The name of the hold that the job of this UUID has on the disk with this map; for g_free(). */
char *halite_hold_name(const struct halite_transfer *transfer, const struct halite_object *map,
                       const char *uuid);

/* It protects that disk, if that has a reference or another hold after the call. */
bool halite_hold_put(struct halite_transfer *transfer, const char *name, struct halite_error *err);
bool halite_hold_remove(struct halite_transfer *transfer, const char *name,
                        struct halite_error *err);
/* The host that put it, for g_free(). Fails with os_errno ENOENT if there is no such hold. */
char *halite_hold_read(struct halite_transfer *transfer, const char *name,
                       struct halite_error *err);

/* Of struct halite_listed. */
GPtrArray *halite_holds_list(struct halite_transfer *transfer, struct halite_error *err);
/* Adds their tags to a set of those of leases. */
bool halite_holds_add_tags(struct halite_transfer *transfer, GHashTable *tags,
                           struct halite_error *err);

#endif
