/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/share.h"

#include <inttypes.h>

#include "halite/base/bytes.h"
#include "halite/remote/reuse.h"

struct halite_share {
    unsigned first, count;
    GHashTable *damaged; /* Keys. */

    GMutex mutex;
    GHashTable *intact; /* Under the mutex. Keys with their claims. */
};

struct halite_share *halite_share_new(struct halite_transfer *transfer, unsigned first,
                                      unsigned count, struct halite_error *err)
{
    GHashTable *damaged =
        count < HALITE_SHARE_SLOTS ? halite_damage_list(transfer->remote, err) : string_set_new();
    struct halite_share *share = damaged ? g_new(struct halite_share, 1) : NULL;

    if (share) {
        *share = (struct halite_share){ first % HALITE_SHARE_SLOTS, count, damaged,
                                        .intact = string_set_new() };
        g_mutex_init(&share->mutex);
    }
    return share;
}

void halite_share_free(struct halite_share *share)
{
    if (share) {
        g_mutex_clear(&share->mutex);
        g_hash_table_unref(share->intact);
        g_hash_table_unref(share->damaged);
        g_free(share);
    }
}

static char *name_of(struct halite_shared_value value)
{
    g_autofree char *hash = halite_hash_format(value.hash);

    return g_strdup_printf("%c%s%" PRIx64, *value.folder, hash, value.claim);
}

bool halite_share_is_due(const struct halite_transfer *transfer, struct halite_shared_value value)
{
    struct halite_share *share = transfer->share;

    if (!share) {
        return true;
    }
    g_autofree char *key = halite_key_of(transfer, value.folder, value.hash),
                    *name = name_of(value);
    uint64_t slot = load_le64(value.hash) % HALITE_SHARE_SLOTS;
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&share->mutex);

    return ((slot + HALITE_SHARE_SLOTS - share->first) % HALITE_SHARE_SLOTS < share->count ||
            g_hash_table_contains(share->damaged, key)) &&
           !g_hash_table_contains(share->intact, name);
}

void halite_share_mark_intact(const struct halite_transfer *transfer,
                              struct halite_shared_value value)
{
    if (transfer->share) {
        G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&transfer->share->mutex);

        g_hash_table_add(transfer->share->intact, name_of(value));
    }
}
