/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A hold keeps sweeps from removing a disk that some host is still fetching. Unlike a lease it
 * never expires, since a guest's writes lie on that disk however long its host is away.
 */
#ifndef HALITE_REMOTE_HOLDS_H
#define HALITE_REMOTE_HOLDS_H

#include "halite/remote/objects.h"

#define HALITE_HOLDS "halite-holds"

/* It protects the disk that has this map, if that has a reference or a hold after the call. */
bool halite_hold_put(struct halite_transfer *transfer, const struct halite_object *map,
                     const char *uuid, struct halite_error *err);
bool halite_hold_remove(struct halite_transfer *transfer, const struct halite_object *map,
                        const char *uuid, struct halite_error *err);

/* Adds their tags to a set of those of leases. */
bool halite_holds_list(struct halite_transfer *transfer, GHashTable *tags,
                       struct halite_error *err);

#endif
