/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/damage.h"

#define DAMAGE_FOLDER "halite-damaged"
#define DAMAGE_TEXT "The next push that needs this sends it again.\n"

static char *note_of(const char *key)
{
    g_autofree char *name = g_strdelimit(g_strdup(key), "/", '-');

    return g_strconcat(DAMAGE_FOLDER "/", name, NULL);
}

void halite_damage_note(struct halite_remote *remote, const char *key)
{
    g_autofree char *note = note_of(key);

    halite_remote_put_bytes(remote, note, DAMAGE_TEXT, strlen(DAMAGE_TEXT), IGNORE_ERROR);
}

void halite_damage_forget(struct halite_remote *remote, const char *key)
{
    g_autofree char *note = note_of(key);

    remote->remove(remote, note, IGNORE_ERROR);
}

GHashTable *halite_damage_list(struct halite_remote *remote, struct halite_error *err)
{
    g_autoptr(GPtrArray) notes =
        halite_remote_list_matching(remote, DAMAGE_FOLDER, "[a-z]+-[0-9a-f]{2}-[0-9a-f]{64}", err);
    GHashTable *keys = notes ? string_set_new() : NULL;

    FOR_EACH (const struct halite_listed, note, notes) {
        g_hash_table_add(keys, g_strdelimit(g_strdup(note->name), "-", '/'));
    }
    return keys;
}

void halite_findings_init(struct halite_findings *findings, GHashTable *damaged)
{
    g_mutex_init(&findings->mutex);
    findings->keys[HALITE_FOUND_DAMAGED] = damaged ?: string_set_new();
    findings->keys[HALITE_FOUND_INTACT] = string_set_new();
}

void halite_findings_clear(struct halite_findings *findings)
{
    g_mutex_clear(&findings->mutex);
    for (size_t i = 0; i < HALITE_FINDING_KINDS; i++) {
        g_hash_table_unref(findings->keys[i]);
    }
}

void halite_findings_add(struct halite_findings *findings, enum halite_finding kind,
                         const char *key)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&findings->mutex);

    g_hash_table_add(findings->keys[kind], g_strdup(key));
}

bool halite_findings_have(struct halite_findings *findings, enum halite_finding kind,
                          const char *key)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&findings->mutex);

    return g_hash_table_contains(findings->keys[kind], key);
}
