/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/index.h"

#include <errno.h>

#include "halite/job/parallel-for.h"

#define MAX_INDEX_BYTES (256 * MIB)
#define SPARE_FILE "halite-reserve"
#define LOCKS_BYTES (64 * KIB)

enum {
    INDEX_VERSION = 1
};

static struct halite_index *index_new(struct halite_transfer *transfer)
{
    struct halite_index *index = g_new0(struct halite_index, 1);

    index->transfer = transfer;
    index->entries = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    index->referenced = string_set_new();
    index->deleted = g_array_new(false, false, sizeof(struct halite_object));
    index->push_counts = string_set_new();
    return index;
}

void halite_index_free(struct halite_index *index)
{
    if (index) {
        halite_lock_free(index->lock);
        g_hash_table_unref(index->entries);
        g_hash_table_unref(index->referenced);
        g_array_unref(index->deleted);
        g_hash_table_unref(index->push_counts);
        g_free(index);
    }
}

void halite_index_add(struct halite_index *index, const char *full_name,
                      struct halite_index_entry entry)
{
    g_hash_table_insert(index->entries, g_strdup(full_name), g_memdup2(&entry, sizeof(entry)));
}

static json_object *member(json_object *root, const char *name, json_type type)
{
    json_object *value = json_object_object_get(root, name);

    return json_object_is_type(value, type) ? value : NULL;
}

static bool decode(struct halite_index *index, json_object *root)
{
    json_object *entries = member(root, "checkpoints", json_type_object);
    json_object *deleted = member(root, "deleted", json_type_array);
    json_object *push_counts = member(root, "pushes", json_type_object);
    bool is_good = entries && deleted && push_counts;
    struct json_object_iter item;

    if (!is_good) {
        return false;
    }
    json_object_object_foreachC(entries, item)
    {
        struct halite_index_entry entry = { .expires_s = json_object_get_int64(
                                                member(item.val, "expires_s", json_type_int)) };

        is_good &= halite_object_decode(item.val, &entry.manifest);
        halite_index_add(index, item.key, entry);
    }
    for (size_t i = 0; i < json_object_array_length(deleted); i++) {
        struct halite_object manifest = { 0 };

        is_good &= halite_object_decode(json_object_array_get_idx(deleted, i), &manifest);
        g_array_append_val(index->deleted, manifest);
    }
    json_object_object_foreachC(push_counts, item)
    {
        g_hash_table_insert(index->push_counts, g_strdup(item.key),
                            GSIZE_TO_POINTER(json_object_get_uint64(item.val)));
    }
    return is_good;
}

/* One that is missing or damaged leaves it empty. */
static bool load(struct halite_index *index, struct halite_error *err)
{
    struct halite_remote *remote = index->transfer->remote;
    struct halite_stored stored;
    /* Without the lock, it may grow between the two requests. */
    g_autofree char *text =
        remote->has(remote, HALITE_INDEX, &stored, err)
            ? halite_remote_get_text(remote, HALITE_INDEX, MIN(stored.bytes + MIB, MAX_INDEX_BYTES),
                                     err)
            : NULL;
    g_autoptr(json_object) root = text ? json_tokener_parse(text) : NULL;
    int version = json_object_get_int(member(root, "version", json_type_int));

    index->is_stored = version == INDEX_VERSION && decode(index, root);
    if (!index->is_stored) {
        g_hash_table_remove_all(index->entries);
        g_array_set_size(index->deleted, 0);
    }
    if (version > INDEX_VERSION) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "%s/" HALITE_INDEX " is of version %d; upgrade Halite", remote->url,
                           version);
    }
    return text || halite_is_lost(err);
}

/* Of references, or of objects. */
struct scan {
    struct halite_index *index;
    const GPtrArray *items;
    GMutex mutex; /* For the index. */
};

static bool add_reference(void *opaque, uint64_t number, struct halite_error *err)
{
    struct scan *s = opaque;
    const char *full_name = s->items->pdata[number];
    struct halite_reference reference = { 0 };
    bool is_read = halite_reference_get(s->index->transfer, full_name, &reference, err);
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&s->mutex);

    struct halite_index_entry entry = { 0 };

    if (is_read) {
        entry.manifest = reference.manifest;
    }
    halite_index_add(s->index, full_name, entry);
    s->index->is_identified |= is_read;
    s->index->is_lost |= is_read && reference.is_indexed && !s->index->is_stored;
    return is_read || halite_is_lost(err) || err->code == HALITE_UNSUPPORTED;
}

static bool add_references(struct halite_index *index, struct halite_error *err)
{
    g_autoptr(GPtrArray) names = halite_references_list(index->transfer, NULL, err);
    g_autoptr(GPtrArray) unknown = g_ptr_array_new();
    struct scan scan = { index, .items = unknown };

    FOR_EACH (char, full_name, names) {
        const struct halite_index_entry *entry = g_hash_table_lookup(index->entries, full_name);

        g_hash_table_add(index->referenced, g_strdup(full_name));
        if (!entry || !entry->manifest.bytes) {
            g_ptr_array_add(unknown, full_name);
        }
    }
    return names && halite_parallel_for(index->transfer->remote->width, unknown->len, add_reference,
                                        &scan, err);
}

static bool add_if_manifest(void *opaque, uint64_t number, struct halite_error *err)
{
    struct scan *s = opaque;
    struct halite_transfer *transfer = s->index->transfer;
    const struct halite_listed *listed = s->items->pdata[number];
    g_autofree char *key = g_strconcat(HALITE_OBJECTS "/", listed->name, NULL);
    g_autofree char *start = halite_transfer_step(transfer, NULL, 0, 0, err)
                                 ? halite_remote_get_text(transfer->remote, key, 1, err)
                                 : NULL;

    if (start && *start != '{') {
        return true;
    }
    g_autofree char *text =
        start ? halite_remote_get_text(transfer->remote, key,
                                       CLAMP(listed->bytes, 1, HALITE_MAX_TEXT_BYTES), err)
              : NULL;
    AUTO(halite_manifest) *manifest = text ? halite_manifest_decode(text, err) : NULL;

    if (!manifest) {
        return halite_is_lost(err) || err->os_errno == EACCES;
    }
    struct halite_object object = { .bytes = strlen(text) };
    g_autofree char *full_name = halite_manifest_full_name(manifest);
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&s->mutex);
    const struct halite_index_entry *entry = g_hash_table_lookup(s->index->entries, full_name);

    halite_hash(text, object.bytes, object.hash);
    g_autofree char *own_key = halite_key_of(transfer, HALITE_OBJECTS, object.hash);

    if (!g_str_equal(key, own_key)) {
        return true;
    }
    s->index->is_identified = true;
    if (!entry || !entry->manifest.bytes) {
        halite_index_add(s->index, full_name, (struct halite_index_entry){ .manifest = object });
    } else if (!halite_object_equal(&entry->manifest, &object)) {
        g_array_append_val(s->index->deleted, object); /* A push has replaced it. */
    }
    return true;
}

/* Nothing says that a manifest without a reference was deleted, so it counts as a checkpoint. */
static bool add_manifests(struct halite_index *index, struct halite_error *err)
{
    struct halite_remote *remote = index->transfer->remote;
    g_autoptr(GPtrArray) objects =
        halite_remote_list_matching(remote, HALITE_OBJECTS, HALITE_HASHED_NAME, err);
    struct scan scan = { index, .items = objects };

    return objects && halite_parallel_for(remote->width, objects->len, add_if_manifest, &scan, err);
}

static void mark_expired(struct halite_index *index)
{
    int64_t now_s =
        index->lock ? halite_lock_taken_s(index->lock) : g_get_real_time() / G_USEC_PER_SEC;

    FOR_EACH_KEY (full_name, index->entries) {
        const struct halite_index_entry *entry = g_hash_table_lookup(index->entries, full_name);

        if (entry->expires_s && entry->expires_s <= now_s &&
            !g_hash_table_contains(index->referenced, full_name)) {
            halite_index_mark_deleted(index, full_name);
        }
    }
}

struct halite_index *halite_index_open(struct halite_transfer *transfer, bool locks,
                                       struct halite_error *err)
{
    AUTO(halite_index) *index = index_new(transfer);

    if ((locks && !(index->lock = halite_lock_take(transfer, HALITE_LOCK_INDEX, err))) ||
        !load(index, err) || !add_references(index, err) ||
        (!index->is_stored && !add_manifests(index, err))) {
        return NULL;
    }
    index->is_identified |= index->is_stored;
    mark_expired(index);
    return TAKE(index);
}

static GList *sorted_keys(GHashTable *table)
{
    return g_list_sort(g_hash_table_get_keys(table), (GCompareFunc)strcmp);
}

static void encode_entries(const struct halite_index *index, json_object *entries)
{
    g_autoptr(GList) names = sorted_keys(index->entries);

    for (const GList *name = names; name; name = name->next) {
        const struct halite_index_entry *entry = g_hash_table_lookup(index->entries, name->data);
        json_object *value = json_add_object(entries, name->data);

        halite_object_encode(value, &entry->manifest);
        if (entry->expires_s) {
            json_add_number(value, "expires_s", entry->expires_s);
        }
    }
}

/* Those of domains that have no checkpoint any more are dropped. */
static void encode_push_counts(const struct halite_index *index, json_object *push_counts)
{
    g_autoptr(GList) sources = sorted_keys(index->push_counts);
    g_autoptr(GHashTable) domains = string_set_new();

    FOR_EACH_KEY (full_name, index->entries) {
        const char *at = strrchr(full_name, '@') ?: full_name;

        g_hash_table_add(domains, g_strndup(full_name, (size_t)(at - full_name)));
    }
    for (const GList *source = sources; source; source = source->next) {
        g_autofree char *domain = g_strndup(source->data, strcspn(source->data, "/"));
        uint64_t count = GPOINTER_TO_SIZE(g_hash_table_lookup(index->push_counts, source->data));

        if (g_hash_table_contains(domains, domain)) {
            json_add_number(push_counts, source->data, count);
        }
    }
}

bool halite_index_save(struct halite_index *index, struct halite_error *err)
{
    g_autoptr(json_object) root = json_pair("version", json_object_new_int(INDEX_VERSION));

    encode_entries(index, json_add_object(root, "checkpoints"));
    json_object *deleted = json_add_array(root, "deleted");

    for (guint i = 0; i < index->deleted->len; i++) {
        halite_object_encode(json_append_object(deleted),
                             &g_array_index(index->deleted, struct halite_object, i));
    }
    encode_push_counts(index, json_add_object(root, "pushes"));
    g_autofree char *text = json_format_file(root);

    return halite_lock_confirm(index->lock, err) &&
           halite_remote_put_bytes(index->transfer->remote, HALITE_INDEX, text, strlen(text), err);
}

bool halite_index_check_found(const struct halite_index *index, struct halite_error *err)
{
    return !index->is_lost ||
           halite_fail(err, HALITE_CORRUPT,
                       "the index of %s, " HALITE_INDEX
                       ", is missing or has been changed; if the remote is still being copied, let "
                       "that finish, or else push any checkpoint "
                       "there, which writes it anew",
                       index->transfer->remote->url);
}

bool halite_index_check_complete(const struct halite_index *index, struct halite_error *err)
{
    g_autoptr(GList) names = sorted_keys(index->entries);
    const char *url = index->transfer->remote->url;

    for (const GList *full_name = names; full_name; full_name = full_name->next) {
        if (!g_hash_table_contains(index->referenced, full_name->data)) {
            return halite_fail(
                err, HALITE_CORRUPT,
                HALITE_REFERENCES "/ lacks %u of the %u checkpoints that were pushed there; if the "
                                  "remote is still being copied, let that finish, or else delete "
                                  "them, starting with 'halite delete %s/%s'",
                g_hash_table_size(index->entries) - g_hash_table_size(index->referenced),
                g_hash_table_size(index->entries), url, (const char *)full_name->data);
        }
    }
    return halite_index_check_found(index, err);
}

void halite_index_mark_deleted(struct halite_index *index, const char *full_name)
{
    const struct halite_index_entry *entry = g_hash_table_lookup(index->entries, full_name);
    struct halite_reference reference;
    struct halite_error ignored; /* The entry is what counts. */

    /* They differ if either is damaged, or if a copy has replaced the reference. */
    if (entry && g_hash_table_contains(index->referenced, full_name) &&
        halite_reference_get(index->transfer, full_name, &reference, &ignored) &&
        !halite_object_equal(&reference.manifest, &entry->manifest)) {
        g_array_append_val(index->deleted, reference.manifest);
    }
    if (entry) {
        g_array_append_val(index->deleted, entry->manifest);
        g_hash_table_remove(index->referenced, full_name);
        g_hash_table_remove(index->entries, full_name);
    }
}

static char *source_of(const char *domain, const char *host)
{
    return g_strconcat(domain, "/", host, NULL);
}

uint64_t halite_index_push_count(const struct halite_index *index, const char *domain,
                                 const char *host)
{
    g_autofree char *source = source_of(domain, host);

    return GPOINTER_TO_SIZE(g_hash_table_lookup(index->push_counts, source));
}

void halite_index_count_push(struct halite_index *index, const char *domain, const char *host)
{
    uint64_t count = halite_index_push_count(index, domain, host);

    g_hash_table_insert(index->push_counts, source_of(domain, host), GSIZE_TO_POINTER(count + 1));
}

bool halite_spare_space_keep(struct halite_remote *remote)
{
    struct halite_stored index = { 0 };

    if (remote->is_on_network) {
        return true;
    }
    remote->has(remote, HALITE_INDEX, &index, IGNORE_ERROR);
    size_t length = LOCKS_BYTES + MIN(index.bytes, HALITE_MAX_TEXT_BYTES);
    g_autofree void *zeros = g_malloc0(length);

    return halite_remote_put_bytes(remote, SPARE_FILE, zeros, length, IGNORE_ERROR);
}

void halite_spare_space_release(struct halite_remote *remote)
{
    if (!remote->is_on_network && halite_remote_has(remote, SPARE_FILE, IGNORE_ERROR) &&
        !halite_spare_space_keep(remote)) {
        halite_spare_space_remove(remote, IGNORE_ERROR);
    }
}

bool halite_spare_space_remove(struct halite_remote *remote, struct halite_error *err)
{
    return remote->is_on_network || remote->remove(remote, SPARE_FILE, err);
}
