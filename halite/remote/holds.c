/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/holds.h"

#include "halite/remote/locks.h"

#define NAME "[0-9a-f]{8}-[0-9a-f-]{36}"

static char *key_of_hold(const struct halite_transfer *transfer, const struct halite_object *map,
                         const char *uuid)
{
    g_autofree char *tag = halite_lease_tag(transfer, map);

    return g_strdup_printf(HALITE_HOLDS "/%s-%s", tag, uuid);
}

bool halite_hold_put(struct halite_transfer *transfer, const struct halite_object *map,
                     const char *uuid, struct halite_error *err)
{
    g_autofree char *key = key_of_hold(transfer, map, uuid);
    g_autofree char *text = g_strdup_printf("%s is fetching a disk.\n", g_get_host_name());

    return halite_remote_put_bytes(transfer->remote, key, text, strlen(text), err);
}

bool halite_hold_remove(struct halite_transfer *transfer, const struct halite_object *map,
                        const char *uuid, struct halite_error *err)
{
    g_autofree char *key = key_of_hold(transfer, map, uuid);

    return transfer->remote->remove(transfer->remote, key, err);
}

bool halite_holds_list(struct halite_transfer *transfer, GHashTable *tags, struct halite_error *err)
{
    g_autoptr(GPtrArray) holds =
        halite_remote_list_matching(transfer->remote, HALITE_HOLDS, NAME, err);

    FOR_EACH (const struct halite_listed, hold, holds) {
        g_hash_table_add(tags, g_strndup(hold->name, strcspn(hold->name, "-")));
    }
    return holds;
}
