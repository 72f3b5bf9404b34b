/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "tests/fuzz/golden-remote.h"

#include <errno.h>
#include <ftw.h>

#include "tests/fuzz/fuzz.h"

#define ROOT GOLDEN_DIR "/v1-pushed-indexed/"

/* Of GBytes, by key. */
static GHashTable *golden, *values;
static GMutex lock;

static GBytes *find(const char *key, struct halite_error *err)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&lock);
    GBytes *value = g_hash_table_lookup(values, key);

    if (!value) {
        halite_error_set_errno(err, ENOENT, "cannot read %s", key);
    }
    return value ? g_bytes_ref(value) : NULL;
}

static bool has(G_GNUC_UNUSED struct halite_remote *remote, const char *key,
                struct halite_stored *stored, struct halite_error *err)
{
    g_autoptr(GBytes) value = find(key, err);

    *stored = (struct halite_stored){ .bytes = value ? g_bytes_get_size(value) : 0,
                                      .written_s = time(NULL) };
    return value;
}

static bool get(G_GNUC_UNUSED struct halite_remote *remote, const char *key, void *buffer,
                size_t length, uint64_t offset, size_t *done, struct halite_error *err)
{
    g_autoptr(GBytes) value = find(key, err);
    size_t size = 0;
    const char *bytes = value ? g_bytes_get_data(value, &size) : NULL;

    *done = 0;
    if (offset < size) {
        *done = MIN(length, size - offset);
        memcpy(buffer, bytes + offset, *done);
    }
    return value;
}

static bool put(G_GNUC_UNUSED struct halite_remote *remote, const char *key,
                const struct halite_body *body, struct halite_error *err)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&lock);
    void *bytes = g_malloc(body->bytes);

    /* A directory would follow these. */
    require(*key != '/' && !strstr(key, "/../") && !g_str_has_prefix(key, "../"));
    require(!body->bytes || body->read(body->opaque, bytes, body->bytes, 0, err));
    g_hash_table_insert(values, g_strdup(key), g_bytes_new_take(bytes, body->bytes));
    return true;
}

static GPtrArray *list(G_GNUC_UNUSED struct halite_remote *remote, const char *folder,
                       G_GNUC_UNUSED struct halite_error *err)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&lock);
    g_autofree char *prefix = g_strconcat(folder, "/", NULL);
    GPtrArray *listing = g_ptr_array_new_with_free_func(g_free);
    GHashTableIter iter;
    void *key, *value;

    for (g_hash_table_iter_init(&iter, values); g_hash_table_iter_next(&iter, &key, &value);) {
        if (g_str_has_prefix(key, prefix)) {
            halite_listing_add(listing, (char *)key + strlen(prefix), g_bytes_get_size(value),
                               time(NULL));
        }
    }
    return listing;
}

static bool remove_key(G_GNUC_UNUSED struct halite_remote *remote, const char *key,
                       G_GNUC_UNUSED struct halite_error *err)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&lock);

    g_hash_table_remove(values, key);
    return true;
}

static int load(const char *path, G_GNUC_UNUSED const struct stat *status, int type)
{
    char *bytes;
    size_t length;

    if (type == FTW_F) {
        require(g_file_get_contents(path, &bytes, &length, NULL));
        g_hash_table_insert(golden, g_strdup(path + strlen(ROOT)), g_bytes_new_take(bytes, length));
    }
    return 0;
}

static void copy(void *key, void *value, G_GNUC_UNUSED void *opaque)
{
    g_hash_table_insert(values, g_strdup(key), g_bytes_ref(value));
}

struct halite_transfer *golden_remote_reset(void)
{
    static char url[] = "golden";
    static struct halite_remote remote = {
        .url = url,
        .has = has,
        .put = put,
        .get = get,
        .list = list,
        .remove = remove_key,
        .width = 1,
    };
    static struct halite_transfer transfer = { .remote = &remote };

    if (!golden) {
        golden = g_hash_table_new(g_str_hash, g_str_equal);
        values =
            g_hash_table_new_full(g_str_hash, g_str_equal, g_free, (GDestroyNotify)g_bytes_unref);
        require(ftw(ROOT, load, 8) == 0);
    }
    g_hash_table_remove_all(values);
    g_hash_table_foreach(golden, copy, NULL);
    return &transfer;
}

struct halite_object golden_remote_add(struct halite_transfer *transfer, const void *bytes,
                                       size_t length)
{
    struct halite_object object = { .bytes = length };
    struct halite_error err;

    halite_hash(bytes, length, object.hash);
    g_autofree char *key = halite_key_of(transfer, HALITE_OBJECTS, object.hash);

    require(halite_remote_put_bytes(transfer->remote, key, bytes, length, &err));
    return object;
}
