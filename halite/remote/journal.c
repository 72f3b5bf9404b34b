/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/journal.h"

#define FOLDER "halite-journals"
#define MAX_JOURNAL_BYTES MIB

struct halite_journal {
    struct halite_remote *remote;
    char *key;

    GMutex mutex; /* For the rest, and held across a put, so that none overtakes another. */
    GString *text;
    bool is_there;
};

struct halite_journal *halite_journal_new(struct halite_remote *remote)
{
    struct halite_journal *journal = g_new0(struct halite_journal, 1);
    g_autofree char *id = g_uuid_string_random();

    journal->remote = remote;
    journal->key = g_strconcat(FOLDER "/", id, NULL);
    journal->text = g_string_new("\n");
    g_mutex_init(&journal->mutex);
    return journal;
}

void halite_journal_free(struct halite_journal *journal)
{
    if (journal) {
        g_mutex_clear(&journal->mutex);
        g_string_free(journal->text, true);
        g_free(journal->key);
        g_free(journal);
    }
}

bool halite_journal_add(struct halite_journal *journal, const char *key, struct halite_error *err)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&journal->mutex);

    if (key) {
        g_string_append_printf(journal->text, "%s\n", key);
    } else if (journal->is_there) {
        return true;
    }
    journal->is_there = halite_remote_put_bytes(journal->remote, journal->key, journal->text->str,
                                                journal->text->len, err);
    return journal->is_there;
}

void halite_journal_close(struct halite_journal *journal)
{
    if (journal->is_there) {
        journal->remote->remove(journal->remote, journal->key, IGNORE_ERROR);
    }
}

/* One that is damaged names nothing. */
static bool read_journal(struct halite_remote *remote, const char *key, GHashTable *keys,
                         struct halite_error *err)
{
    g_autofree char *text = halite_remote_get_text(remote, key, MAX_JOURNAL_BYTES, err);

    for (char *rest = text; rest;) {
        g_hash_table_add(keys, g_strdup(strsep(&rest, "\n")));
    }
    return text || halite_is_lost(err);
}

GPtrArray *halite_journals_read(struct halite_remote *remote, GHashTable *keys,
                                struct halite_error *err)
{
    g_autoptr(GPtrArray) listing =
        halite_remote_list_matching(remote, FOLDER, "[0-9a-f-]{36}", err);
    g_autoptr(GPtrArray) journals = g_ptr_array_new_with_free_func(g_free);

    FOR_EACH (const struct halite_listed, listed, listing) {
        char *key = g_strconcat(FOLDER "/", listed->name, NULL);

        g_ptr_array_add(journals, key);
        if (!read_journal(remote, key, keys, err)) {
            return NULL;
        }
    }
    return listing ? g_steal_pointer(&journals) : NULL;
}
