/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/store/transfer/sweep.h"

#include "halite/store/transfer/crew.h"
#include "halite/store/transfer/references.h"

struct sweep {
    struct halite_transfer *transfer;
    struct halite_lock *lock;
    struct halite_swept *swept;
    const GPtrArray *labels;
    const char *folder;
    const GPtrArray *listing; /* Of that. */

    GMutex mutex;       /* For these, while they grow. */
    GHashTable *needed; /* Keys. */
    GHashTable *maps;   /* The keys of those whose chunks are, or will be, among them. */
};

/* Returns whether it is new. */
static bool add(struct sweep *s, GHashTable *set, const char *folder, const uint8_t *hash)
{
    char *key = halite_key_of(s->transfer, folder, hash);
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&s->mutex);

    return g_hash_table_add(set, key);
}

static bool mark_chunks(struct sweep *s, const struct halite_part *part, struct halite_error *err)
{
    struct halite_sent_disk sent = { part->object, part->digest };
    g_autoptr(GArray) hashes = halite_disk_list_chunks(s->transfer, &sent, err);

    for (size_t i = 0; hashes && i < hashes->len; i++) {
        add(s, s->needed, HALITE_CHUNKS, (uint8_t *)hashes->data + i * HALITE_HASH_BYTES);
    }
    return hashes;
}

static bool mark_parts(struct sweep *s, const struct halite_manifest *manifest,
                       struct halite_error *err)
{
    add(s, s->needed, HALITE_OBJECTS, manifest->object.hash);
    for (guint i = 0; i < manifest->parts->len; i++) {
        const struct halite_part *part = manifest->parts->pdata[i];

        add(s, s->needed, HALITE_OBJECTS, part->object.hash);
        if (part->pieces.bytes) {
            add(s, s->needed, HALITE_OBJECTS, part->pieces.hash);
        }
        if (halite_part_is_disk(part) && add(s, s->maps, HALITE_OBJECTS, part->object.hash) &&
            !mark_chunks(s, part, err)) {
            return false;
        }
    }
    return true;
}

static bool mark(void *opaque, uint64_t index, struct halite_error *err)
{
    struct sweep *s = opaque;
    const char *label = s->labels->pdata[index];
    AUTO(halite_manifest) *manifest = halite_transfer_step(s->transfer, NULL, 0, 0, err)
                                          ? halite_reference_read(s->transfer, label, err)
                                          : NULL;

    return (manifest && mark_parts(s, manifest, err)) ||
           halite_fail_prefix(err, "cannot tell what %s needs", label);
}

/* Another delete may remove a checkpoint as it is read. None can appear. */
static bool mark_all(struct sweep *s, struct halite_error *err)
{
    struct halite_error cause;

    for (guint count = G_MAXUINT;;) {
        g_autoptr(GPtrArray) labels = halite_references_list(s->transfer, NULL, err);

        if (!labels) {
            return false;
        }
        if (labels->len >= count) {
            *err = cause;
            return false;
        }
        count = labels->len;
        s->labels = labels;
        s->swept->is_empty = !count;
        g_hash_table_remove_all(s->maps);
        if (halite_crew_run(s->transfer->remote->width, count, mark, s, &cause)) {
            return true;
        }
    }
}

/* Anything else there is not ours. */
static bool is_named_by_hash(const char *name)
{
    uint8_t hash[HALITE_HASH_BYTES];

    return strlen(name) > 3 && name[2] == '/' && strncmp(name, name + 3, 2) == 0 &&
           halite_hash_parse(name + 3, hash);
}

static bool remove_unless_needed(void *opaque, uint64_t index, struct halite_error *err)
{
    struct sweep *s = opaque;
    struct halite_remote *remote = s->transfer->remote;
    const struct halite_listed *listed = s->listing->pdata[index];
    g_autofree char *key = g_strconcat(s->folder, "/", listed->name, NULL);
    g_autofree char *folded = g_ascii_strdown(key, -1); /* Some file systems ignore case. */

    if (!is_named_by_hash(listed->name) || g_hash_table_contains(s->needed, folded)) {
        return true;
    }
    if (!halite_transfer_step(s->transfer, "Freeing", s->swept->freed_bytes, 0, err) ||
        !halite_lock_check(s->lock, err) || !remote->remove(remote, key, err)) {
        return false;
    }
    s->swept->freed_bytes += listed->bytes;
    return true;
}

static bool sweep_folder(struct sweep *s, const char *folder, struct halite_error *err)
{
    struct halite_remote *remote = s->transfer->remote;
    g_autoptr(GPtrArray) listing = remote->list(remote, folder, err);

    s->folder = folder;
    s->listing = listing;
    return listing && halite_lock_confirm(s->lock, err) &&
           halite_crew_run(remote->width, listing->len, remove_unless_needed, s, err) &&
           halite_lock_check(s->lock, err) && remote->abort_puts(remote, folder, err);
}

bool halite_sweep(struct halite_transfer *transfer, struct halite_lock *lock,
                  struct halite_swept *swept, struct halite_error *err)
{
    g_autoptr(GHashTable) needed = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    g_autoptr(GHashTable) maps = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    struct sweep s = { transfer, lock, swept, .needed = needed, .maps = maps };

    /* Maps go first, so that none that is left seems to vouch for chunks that have gone. */
    return mark_all(&s, err) && sweep_folder(&s, HALITE_OBJECTS, err) &&
           sweep_folder(&s, HALITE_CHUNKS, err);
}
