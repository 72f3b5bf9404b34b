/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/damage.h"

#define FOLDER "halite-damaged"
#define TEXT "The next push that needs this sends it again.\n"

static char *note_of(const char *key)
{
    g_autofree char *name = g_strdelimit(g_strdup(key), "/", '-');

    return g_strconcat(FOLDER "/", name, NULL);
}

void halite_damage_note(struct halite_remote *remote, const char *key)
{
    g_autofree char *note = note_of(key);

    halite_remote_put_bytes(remote, note, TEXT, strlen(TEXT), IGNORE_ERROR);
}

void halite_damage_forget(struct halite_remote *remote, const char *key)
{
    g_autofree char *note = note_of(key);

    remote->remove(remote, note, IGNORE_ERROR);
}

GHashTable *halite_damage_list(struct halite_remote *remote, struct halite_error *err)
{
    g_autoptr(GPtrArray) notes =
        halite_remote_list_matching(remote, FOLDER, "[a-z]+-[0-9a-f]{2}-[0-9a-f]{64}", err);
    GHashTable *keys = notes ? string_set_new() : NULL;

    FOR_EACH (const struct halite_listed, note, notes) {
        g_hash_table_add(keys, g_strdelimit(g_strdup(note->name), "-", '/'));
    }
    return keys;
}
