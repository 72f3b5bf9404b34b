/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/holds.h"

#include "halite/remote/locks.h"

#define FOLDER "halite-holds"
#define NAME "[0-9a-f]{8}-[0-9a-f-]{36}"
#define AFTER_HOST " is fetching a disk.\n"

enum {
    MAX_TEXT_BYTES = 512
};

char *halite_hold_name(const struct halite_transfer *transfer, const struct halite_object *map,
                       const char *uuid)
{
    g_autofree char *tag = halite_lease_tag(transfer, map);

    return g_strconcat(tag, "-", uuid, NULL);
}

bool halite_hold_put(struct halite_transfer *transfer, const char *name, struct halite_error *err)
{
    g_autofree char *key = g_strconcat(FOLDER "/", name, NULL);
    g_autofree char *text = g_strconcat(g_get_host_name(), AFTER_HOST, NULL);

    return halite_remote_put_bytes(transfer->remote, key, text, strlen(text), err);
}

bool halite_hold_remove(struct halite_transfer *transfer, const char *name,
                        struct halite_error *err)
{
    g_autofree char *key = g_strconcat(FOLDER "/", name, NULL);

    return transfer->remote->remove(transfer->remote, key, err);
}

char *halite_hold_read(struct halite_transfer *transfer, const char *name, struct halite_error *err)
{
    g_autofree char *key = g_strconcat(FOLDER "/", name, NULL);
    g_autofree char *text = halite_remote_get_text(transfer->remote, key, MAX_TEXT_BYTES, err);

    return text ? g_strndup(text, strcspn(text, " \n")) : NULL;
}

GPtrArray *halite_holds_list(struct halite_transfer *transfer, struct halite_error *err)
{
    return halite_remote_list_matching(transfer->remote, FOLDER, NAME, err);
}

bool halite_holds_add_tags(struct halite_transfer *transfer, GHashTable *tags,
                           struct halite_error *err)
{
    g_autoptr(GPtrArray) holds = halite_holds_list(transfer, err);

    FOR_EACH (const struct halite_listed, hold, holds) {
        g_hash_table_add(tags, g_strndup(hold->name, strcspn(hold->name, "-")));
    }
    return holds;
}
