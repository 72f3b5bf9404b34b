/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/reuse.h"

#include "halite/remote/damage.h"

/* What a push reads again beyond its share of the rotation, so that a small checkpoint is checked
 * whole. */
#define LOCAL_ALLOWANCE_BYTES (256 * MIB)
#define NETWORK_ALLOWANCE_BYTES (64 * MIB)
#define DAY_S (G_TIME_SPAN_DAY / G_TIME_SPAN_SECOND)

struct halite_reuse {
    struct halite_remote *remote;
    struct halite_reuse_policy policy;
    bool archives;
    bool reads_all; /* The notes of damage cannot be read. */
    struct halite_findings findings;

    GMutex mutex; /* For the rest. */
    uint64_t allowance_bytes;
};

struct halite_reuse *halite_reuse_new(struct halite_remote *remote,
                                      struct halite_reuse_policy policy)
{
    struct halite_reuse *reuse = g_new0(struct halite_reuse, 1);
    struct halite_remote *plain = halite_remote_outermost(remote);
    GHashTable *damaged = halite_damage_list(remote, IGNORE_ERROR);

    reuse->remote = remote;
    reuse->policy = policy;
    reuse->archives = plain->archives && plain->archives(plain);
    reuse->reads_all = !damaged;
    halite_findings_init(&reuse->findings, damaged);
    reuse->allowance_bytes =
        remote->is_on_network ? NETWORK_ALLOWANCE_BYTES : LOCAL_ALLOWANCE_BYTES;
    g_mutex_init(&reuse->mutex);
    return reuse;
}

void halite_reuse_free(struct halite_reuse *reuse)
{
    if (reuse) {
        g_mutex_clear(&reuse->mutex);
        halite_findings_clear(&reuse->findings);
        g_free(reuse);
    }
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

    if (halite_findings_have(&reuse->findings, HALITE_FOUND_INTACT, value->key)) {
        return true;
    }
    if (halite_findings_have(&reuse->findings, HALITE_FOUND_DAMAGED, value->key) ||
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
    halite_findings_add(&reuse->findings, HALITE_FOUND_INTACT, value->key);
    return true;
}

void halite_reuse_mark_damaged(struct halite_reuse *reuse, const char *key)
{
    halite_findings_add(&reuse->findings, HALITE_FOUND_DAMAGED, key);
}

void halite_reuse_mark_sent(struct halite_reuse *reuse, const char *key)
{
    halite_findings_add(&reuse->findings, HALITE_FOUND_INTACT, key);
    if (halite_findings_have(&reuse->findings, HALITE_FOUND_DAMAGED, key)) {
        halite_damage_forget(reuse->remote, key);
    }
}
