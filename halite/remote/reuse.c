/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/reuse.h"

/* What a push reads again beyond its share of the rotation, so that a small checkpoint is checked
 * whole. */
#define LOCAL_ALLOWANCE_BYTES (256 * MIB)
#define NETWORK_ALLOWANCE_BYTES (64 * MIB)
#define DAY_S (G_TIME_SPAN_DAY / G_TIME_SPAN_SECOND)

#define DAMAGE_FOLDER "halite-damaged"
#define DAMAGE_TEXT "The next push that needs this sends it again.\n"

struct halite_reuse {
    struct halite_remote *remote;
    struct halite_reuse_policy policy;
    bool archives;
    bool reads_all; /* The notes of damage cannot be read. */

    GMutex mutex; /* For the rest. */
    GHashTable *good, *damaged;
    uint64_t allowance_bytes;
};

struct halite_reuse *halite_reuse_new(struct halite_remote *remote,
                                      struct halite_reuse_policy policy)
{
    struct halite_reuse *reuse = g_new0(struct halite_reuse, 1);
    struct halite_remote *plain = halite_remote_outermost(remote);

    reuse->remote = remote;
    reuse->policy = policy;
    reuse->archives = plain->archives && plain->archives(plain);
    reuse->damaged = halite_damage_list(remote, IGNORE_ERROR);
    reuse->reads_all = !reuse->damaged;
    reuse->damaged = reuse->damaged ?: string_set_new();
    reuse->good = string_set_new();
    reuse->allowance_bytes =
        remote->is_on_network ? NETWORK_ALLOWANCE_BYTES : LOCAL_ALLOWANCE_BYTES;
    g_mutex_init(&reuse->mutex);
    return reuse;
}

void halite_reuse_free(struct halite_reuse *reuse)
{
    if (reuse) {
        g_mutex_clear(&reuse->mutex);
        g_hash_table_unref(reuse->good);
        g_hash_table_unref(reuse->damaged);
        g_free(reuse);
    }
}

static bool contains(struct halite_reuse *reuse, GHashTable *set, const char *key)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&reuse->mutex);

    return g_hash_table_contains(set, key);
}

static void add(struct halite_reuse *reuse, GHashTable *set, const char *key)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&reuse->mutex);

    g_hash_table_add(set, g_strdup(key));
}

static bool spend_allowance(struct halite_reuse *reuse, uint64_t bytes)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&reuse->mutex);

    if (bytes > reuse->allowance_bytes) {
        return false;
    }
    reuse->allowance_bytes -= bytes;
    return true;
}

/* A key ends with a hash, so its last two digits share the keys out evenly among the pushes of a
 * rotation. */
static bool is_due(struct halite_reuse *reuse, const struct halite_reusable *value,
                   const struct halite_stored *stored)
{
    const struct halite_reuse_policy *policy = &reuse->policy;
    uint64_t slot = g_ascii_strtoull(value->key + strlen(value->key) - 2, NULL, 16);

    return reuse->reads_all || value->bytes <= HALITE_SMALL_BYTES ||
           slot % HALITE_ROTATION_PUSHES == policy->push_count % HALITE_ROTATION_PUSHES ||
           (policy->last_push_s && stored->written_s > policy->last_push_s) ||
           spend_allowance(reuse, value->bytes);
}

/* S3 counts in days, which end at midnight UTC. */
bool halite_reuse_is_aging(const struct halite_reuse *reuse, const struct halite_stored *stored)
{
    const struct halite_stored *fresh = &reuse->policy.fresh;
    bool is_of_today = stored->written_s && stored->written_s / DAY_S >= fresh->written_s / DAY_S;

    if (stored->expires_s) {
        return !is_of_today || !fresh->expires_s || stored->expires_s < fresh->expires_s;
    }
    return reuse->archives && !is_of_today;
}

bool halite_reuse_allows(struct halite_reuse *reuse, const struct halite_reusable *value)
{
    struct halite_remote *remote = reuse->remote;
    struct halite_stored stored;
    struct halite_error ignored; /* Where asking fails, so will putting, which reports why. */

    if (contains(reuse, reuse->good, value->key)) {
        return true;
    }
    if (contains(reuse, reuse->damaged, value->key) ||
        !remote->has(remote, value->key, &stored, &ignored) || stored.is_archived ||
        !stored.bytes || (!value->is_packed && stored.bytes != value->bytes)) {
        return false;
    }
    if (is_due(reuse, value, &stored) && !value->is_intact(value->opaque)) {
        return false;
    }
    if (halite_reuse_is_aging(reuse, &stored) && !remote->renew(remote, value->key, &ignored)) {
        return false;
    }
    add(reuse, reuse->good, value->key);
    return true;
}

void halite_reuse_mark_damaged(struct halite_reuse *reuse, const char *key)
{
    add(reuse, reuse->damaged, key);
}

void halite_reuse_mark_sent(struct halite_reuse *reuse, const char *key)
{
    add(reuse, reuse->good, key);
    if (contains(reuse, reuse->damaged, key)) {
        halite_damage_forget(reuse->remote, key);
    }
}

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
