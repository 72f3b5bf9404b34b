/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A name proves nothing. A key is ours if a deleted checkpoint or a journal names it. Where a push
 * was interrupted or a deleted manifest is damaged, content can show it too, for the formats that
 * only Halite writes. What names a key goes after it, so that a sweep that is killed can be redone.
 */
#include "halite/remote/sweep.h"

#include "halite/format/record.h"
#include "halite/job/parallel-for.h"
#include "halite/remote/cached-object.h"
#include "halite/remote/damage.h"
#include "halite/remote/holds.h"
#include "halite/remote/read-order.h"

struct marks {
    GHashTable *keys;
    GHashTable *maps; /* The keys of those whose chunks are, or will be, among them. */
};

struct sweep {
    struct halite_transfer *transfer;
    struct halite_index *index;
    struct halite_lock *lock;
    struct halite_sweep_result *result;
    const GPtrArray *items; /* Of the step in hand. */
    GHashTable *leases;     /* As halite_lock_list_leases() gives them, with the holds. */
    atomic_bool checks_content, lacks_manifest;

    GMutex mutex; /* For the rest, while they grow. */
    struct marks needed, ours;
    GHashTable *tags;      /* That a lease or a hold on a part of the needed would have. */
    GHashTable *manifests; /* The keys of the deleted. */
    GArray *leased;        /* Of struct halite_object: the deleted that stay. */
    GPtrArray *freed;      /* Of struct halite_manifest: the others. */
};

static void sweep_clear(struct sweep *s)
{
    GHashTable *sets[] = { s->needed.keys, s->needed.maps, s->ours.keys, s->ours.maps,
                           s->manifests,   s->leases,      s->tags };

    for (size_t i = 0; i < ARRAY_COUNT(sets); i++) {
        g_clear_pointer(&sets[i], g_hash_table_unref);
    }
    g_array_unref(s->leased);
    g_ptr_array_unref(s->freed);
}

static bool for_each(struct sweep *s, const GPtrArray *items, halite_task_fn *task,
                     struct halite_error *err)
{
    s->items = items;
    return items && halite_parallel_for(s->transfer->remote->width, items->len, task, s, err);
}

/* Returns whether it is new. */
static bool add(struct sweep *s, GHashTable *set, const char *folder, const uint8_t *hash)
{
    char *key = halite_key_of(s->transfer, folder, hash);
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&s->mutex);

    return g_hash_table_add(set, key);
}

static bool mark_chunks(struct sweep *s, GHashTable *keys, const struct halite_part *part,
                        struct halite_error *err)
{
    struct halite_sent_disk sent = { part->object, part->digest };
    g_autoptr(GArray) hashes = halite_disk_list_chunks(s->transfer, &sent, err);

    for (size_t i = 0; hashes && i < hashes->len; i++) {
        add(s, keys, HALITE_CHUNKS, (uint8_t *)hashes->data + i * HALITE_HASH_BYTES);
    }
    return hashes;
}

static bool can_be_leased(const struct halite_part *part)
{
    return part->kind == HALITE_PART_MEMORY || part->kind == HALITE_PART_DISK;
}

static void add_tag(struct sweep *s, const struct halite_part *part)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&s->mutex);

    g_hash_table_add(s->tags, halite_lease_tag(s->transfer, &part->object));
}

/* After a map that is lost it goes on, and fails at the end. */
static bool mark_parts(struct sweep *s, const struct marks *marks,
                       const struct halite_manifest *manifest, struct halite_error *err)
{
    bool is_whole = true;

    add(s, marks->keys, HALITE_OBJECTS, manifest->object.hash);
    for (guint i = 0; i < manifest->parts->len && (is_whole || halite_is_lost(err)); i++) {
        const struct halite_part *part = manifest->parts->pdata[i];

        add(s, marks->keys, HALITE_OBJECTS, part->object.hash);
        if (marks == &s->needed && can_be_leased(part)) {
            add_tag(s, part);
        }
        if (part->pieces.bytes) {
            add(s, marks->keys, HALITE_OBJECTS, part->pieces.hash);
        }
        if (part->kind == HALITE_PART_DISK) {
            uint8_t hash[HALITE_HASH_BYTES];

            halite_read_order_hash(manifest, part, hash);
            add(s, marks->keys, HALITE_READ_ORDERS, hash);
        }
        if (halite_part_is_disk(part) && add(s, marks->maps, HALITE_OBJECTS, part->object.hash)) {
            is_whole &= mark_chunks(s, marks->keys, part, err);
        }
    }
    return is_whole;
}

static bool mark_checkpoint(void *opaque, uint64_t index, struct halite_error *err)
{
    struct sweep *s = opaque;
    const char *full_name = s->items->pdata[index];
    AUTO(halite_manifest) *manifest = halite_transfer_step(s->transfer, NULL, 0, 0, err)
                                          ? halite_reference_read(s->transfer, full_name, err)
                                          : NULL;

    return (manifest && mark_parts(s, &s->needed, manifest, err)) ||
           halite_fail_prefix(err, "cannot tell what %s needs", full_name);
}

/* A copy that a syncing program has set aside may be all that names one side of a conflict. */
static bool mark_other_file(void *opaque, uint64_t index, struct halite_error *err)
{
    struct sweep *s = opaque;
    struct halite_reference reference;
    struct halite_error ignored; /* Then it is no reference. */

    if (!halite_reference_get_key(s->transfer, s->items->pdata[index], &reference, &ignored)) {
        return true;
    }
    g_autofree char *key = halite_key_of(s->transfer, HALITE_OBJECTS, reference.manifest.hash);

    if (g_hash_table_contains(s->manifests, key)) {
        return true;
    }
    AUTO(halite_manifest) *manifest = halite_manifest_fetch(s->transfer, &reference.manifest, err);

    return (manifest && mark_parts(s, &s->needed, manifest, err)) || halite_is_lost(err);
}

static bool is_leased(const struct sweep *s, const struct halite_manifest *manifest)
{
    FOR_EACH (const struct halite_part, part, manifest->parts) {
        g_autofree char *tag = halite_lease_tag(s->transfer, &part->object);

        if (can_be_leased(part) && g_hash_table_contains(s->leases, tag)) {
            return true;
        }
    }
    return false;
}

/* The guest's host has its own copy of the manifest and the maps, and needs only the data. */
static bool fail_in_use(struct halite_error *err)
{
    return halite_fail(err, HALITE_CORRUPT,
                       "a guest may need a deleted checkpoint that is damaged; wait for its "
                       "restore, or see --release-hold");
}

static bool check_leases_are_known(const struct sweep *s, struct halite_error *err)
{
    FOR_EACH_KEY (tag, s->lacks_manifest ? s->leases : NULL) {
        if (!g_hash_table_contains(s->tags, tag)) {
            return fail_in_use(err);
        }
    }
    return true;
}

static bool mark_deleted(void *opaque, uint64_t index, struct halite_error *err)
{
    struct sweep *s = opaque;
    const struct halite_object *object =
        &g_array_index(s->index->deleted, struct halite_object, index);
    AUTO(halite_manifest) *manifest = halite_transfer_step(s->transfer, NULL, 0, 0, err)
                                          ? halite_manifest_fetch(s->transfer, object, err)
                                          : NULL;
    bool stays = manifest && is_leased(s, manifest);

    add(s, s->ours.keys, HALITE_OBJECTS, object->hash);
    if (!manifest || !mark_parts(s, stays ? &s->needed : &s->ours, manifest, err)) {
        s->checks_content = true;
        if (!manifest) {
            s->lacks_manifest = true;
        }
        if (!halite_is_lost(err) || stays) {
            return halite_is_lost(err) && fail_in_use(err);
        }
    }
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&s->mutex);

    if (stays) {
        g_array_append_val(s->leased, *object);
    } else if (manifest) {
        g_ptr_array_add(s->freed, TAKE(manifest));
    }
    return true;
}

static bool mark_all(struct sweep *s, struct halite_error *err)
{
    const GArray *deleted = s->index->deleted;
    g_autoptr(GPtrArray) names = g_ptr_array_new();

    FOR_EACH_KEY (full_name, s->index->referenced) {
        g_ptr_array_add(names, (char *)full_name);
    }
    for (guint i = 0; i < deleted->len; i++) {
        add(s, s->manifests, HALITE_OBJECTS, g_array_index(deleted, struct halite_object, i).hash);
    }
    if (!halite_index_check_complete(s->index, err) || !for_each(s, names, mark_checkpoint, err) ||
        !(s->leases = halite_lock_list_leases(s->lock, err)) ||
        !halite_holds_add_tags(s->transfer, s->leases, err)) {
        return false;
    }
    g_autoptr(GPtrArray) other_files = halite_references_list_other_files(s->transfer, err);

    return for_each(s, other_files, mark_other_file, err) &&
           halite_parallel_for(s->transfer->remote->width, deleted->len, mark_deleted, s, err) &&
           check_leases_are_known(s, err);
}

static bool is_image(struct halite_transfer *transfer, const char *key)
{
    uint8_t raw[HALITE_PREAMBLE_BYTES];
    struct halite_preamble preamble;
    size_t length;

    return transfer->remote->get(transfer->remote, key, raw, sizeof(raw), 0, &length,
                                 IGNORE_ERROR) &&
           halite_preamble_decode(raw, length, &preamble, IGNORE_ERROR);
}

static bool is_ours(struct sweep *s, const char *key)
{
    return g_hash_table_contains(s->ours.keys, key) ||
           (s->checks_content &&
            (g_str_has_prefix(key, HALITE_CHUNKS) ? halite_chunk_fits_key(s->transfer, key)
                                                  : is_image(s->transfer, key)));
}

static bool remove_if_ours(void *opaque, uint64_t index, struct halite_error *err)
{
    struct sweep *s = opaque;
    struct halite_remote *remote = s->transfer->remote;
    const struct halite_listed *listed = s->items->pdata[index];

    if (!halite_transfer_step(s->transfer, "Freeing", s->result->freed_bytes, 0, err)) {
        return false;
    }
    if (!is_ours(s, listed->name)) {
        s->result->foreign_count++;
        return true;
    }
    if (!halite_lock_check(s->lock, err) || !remote->remove(remote, listed->name, err)) {
        return false;
    }
    s->result->freed_bytes += listed->bytes;
    return true;
}

static bool sweep_folder(struct sweep *s, const char *folder, struct halite_error *err)
{
    struct halite_remote *remote = s->transfer->remote;
    g_autoptr(GPtrArray) listing =
        halite_remote_list_matching(remote, folder, HALITE_HASHED_NAME, err);
    g_autoptr(GPtrArray) parts = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GPtrArray) manifests = g_ptr_array_new_with_free_func(g_free);

    FOR_EACH (const struct halite_listed, listed, listing) {
        g_autofree char *key = g_strconcat(folder, "/", listed->name, NULL);

        if (!g_hash_table_contains(s->needed.keys, key)) {
            halite_listing_add(g_hash_table_contains(s->manifests, key) ? manifests : parts, key,
                               listed->bytes, listed->written_s);
        }
    }
    return listing && halite_lock_confirm(s->lock, err) &&
           for_each(s, parts, remove_if_ours, err) && for_each(s, manifests, remove_if_ours, err) &&
           halite_lock_check(s->lock, err) && remote->abort_puts(remote, folder, s->ours.keys, err);
}

static void evict_freed(const struct sweep *s, const struct halite_cache *cache)
{
    FOR_EACH (const struct halite_manifest, manifest, s->freed) {
        FOR_EACH (const struct halite_part, part, manifest->parts) {
            g_autofree char *key = halite_key_of(s->transfer, HALITE_OBJECTS, part->object.hash);

            if (part->pieces.bytes && !g_hash_table_contains(s->needed.keys, key)) {
                halite_cached_object_evict(s->transfer, part, cache);
            }
        }
    }
}

static void forget_damage(const struct sweep *s)
{
    g_autoptr(GHashTable) damaged = halite_damage_list(s->transfer->remote, IGNORE_ERROR);

    FOR_EACH_KEY (key, damaged) {
        if (!g_hash_table_contains(s->needed.keys, key)) {
            halite_damage_forget(s->transfer->remote, key);
        }
    }
}

static bool remove_journal(void *opaque, uint64_t index, struct halite_error *err)
{
    const struct sweep *s = opaque;

    return s->transfer->remote->remove(s->transfer->remote, s->items->pdata[index], err);
}

bool halite_sweep(struct halite_index *index, struct halite_lock *lock,
                  const struct halite_cache *cache, struct halite_sweep_result *result,
                  struct halite_error *err)
{
    __attribute__((cleanup(sweep_clear))) struct sweep s = {
        index->transfer,
        index,
        lock,
        result,
        .needed = { string_set_new(), string_set_new() },
        .ours = { string_set_new(), string_set_new() },
        .tags = string_set_new(),
        .manifests = string_set_new(),
        .leased = g_array_new(false, false, sizeof(struct halite_object)),
        .freed = halite_manifests_new(),
    };
    g_autoptr(GPtrArray) journals =
        mark_all(&s, err) ? halite_journals_read(s.transfer->remote, s.ours.keys, err) : NULL;

    if (!journals) {
        return false;
    }
    s.checks_content = s.checks_content || journals->len;
    evict_freed(&s, cache);
    if (!sweep_folder(&s, HALITE_READ_ORDERS, err) || !sweep_folder(&s, HALITE_CHUNKS, err) ||
        !sweep_folder(&s, HALITE_OBJECTS, err) || !for_each(&s, journals, remove_journal, err)) {
        return false;
    }
    forget_damage(&s);
    result->leased_count = s.leased->len;
    g_array_append_vals(g_array_set_size(index->deleted, 0), s.leased->data, s.leased->len);
    return true;
}
