/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/share.h"

#include <inttypes.h>

#include "halite/base/bytes.h"
#include "halite/remote/damage.h"

struct halite_share {
    unsigned first, count;
    struct halite_findings findings; /* What is intact goes by name_of(). */
};

struct halite_share *halite_share_new(struct halite_transfer *transfer, unsigned first,
                                      unsigned count, struct halite_error *err)
{
    GHashTable *damaged =
        count < HALITE_SHARE_SLOTS ? halite_damage_list(transfer->remote, err) : string_set_new();
    struct halite_share *share = damaged ? g_new(struct halite_share, 1) : NULL;

    if (share) {
        share->first = first % HALITE_SHARE_SLOTS;
        share->count = count;
        halite_findings_init(&share->findings, damaged);
    }
    return share;
}

void halite_share_free(struct halite_share *share)
{
    if (share) {
        halite_findings_clear(&share->findings);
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

    return ((slot + HALITE_SHARE_SLOTS - share->first) % HALITE_SHARE_SLOTS < share->count ||
            halite_findings_have(&share->findings, HALITE_FOUND_DAMAGED, key)) &&
           !halite_findings_have(&share->findings, HALITE_FOUND_INTACT, name);
}

void halite_share_mark_intact(const struct halite_transfer *transfer,
                              struct halite_shared_value value)
{
    if (transfer->share) {
        g_autofree char *name = name_of(value);

        halite_findings_add(&transfer->share->findings, HALITE_FOUND_INTACT, name);
    }
}
