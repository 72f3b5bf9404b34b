/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/transfer/location.h"

#include <errno.h>

#include "halite/remote/index.h"
#include "halite/remote/storage/remote.h"
#include "halite/text/sizes.h"

#define DEFAULT_CACHE "/var/cache/halite"
#define DEFAULT_CACHE_BYTES (10 * GIB)

char *location_split(const char *text, char **full_name)
{
    const char *slash = strrchr(text, '/');
    bool is_url = halite_is_url(text);

    *full_name = NULL;
    if (!slash || slash == text || !strchr(slash, '@') ||
        (is_url ? slash < strstr(text, "://") + 3 : g_file_test(text, G_FILE_TEST_EXISTS))) {
        return g_strdup(text);
    }
    if (is_url && g_ascii_strncasecmp(text, "file:", 5) == 0) {
        *full_name = g_uri_unescape_string(slash + 1, "/");
    }
    *full_name = *full_name ?: g_strdup(slash + 1);
    return g_strndup(text, (size_t)(slash - text));
}

bool location_is_named(const char *text)
{
    g_autofree char *full_name = NULL, *url = location_split(text, &full_name);
    static const char *const signs[] = { HALITE_REFERENCES "/", HALITE_KEYS_FOLDER "/",
                                         HALITE_INDEX };

    for (size_t i = 0; strchr(text, '/') && i < ARRAY_COUNT(signs); i++) {
        g_autofree char *path = g_build_filename(url, signs[i], NULL);

        if (g_file_test(path, G_FILE_TEST_EXISTS)) {
            return true;
        }
    }
    return halite_is_url(text);
}

struct location *location_open_with_key(const char *url, const struct halite_key *key, bool creates,
                                        struct halite_error *err)
{
    AUTO(location) *location = g_new0(struct location, 1);

    location->key = key ? g_memdup2(key, sizeof(*key)) : NULL;
    location->plain = halite_remote_open(url, creates, err);
    location->transfer.remote =
        location->plain && key ? halite_encrypted_open(location->plain, key, err) : location->plain;
    return location->transfer.remote ? TAKE(location) : NULL;
}

struct location *location_open(const char *text, const char *key_file, bool creates,
                               struct halite_error *err)
{
    g_autofree char *full_name = NULL, *url = location_split(text, &full_name);
    struct halite_key key = { 0 };

    if (full_name && creates) {
        return halite_fail_null(
            err, HALITE_INVALID,
            "a checkpoint keeps its name, so push it to %s; if '%s' is a folder, end "
            "it with a slash",
            url, full_name);
    }
    struct location *location =
        !key_file || halite_key_read(key_file, &key, err)
            ? location_open_with_key(url, key_file ? &key : NULL, creates && !key.is_password, err)
            : NULL;

    if (!location && creates && key.is_password && err->os_errno == ENOENT) {
        halite_key_fail_password(err);
    }
    explicit_bzero(&key, sizeof(key));
    if (location) {
        location->full_name = g_steal_pointer(&full_name);
        location->transfer.notes_damage = true;
    }
    return location;
}

void location_free(struct location *location)
{
    if (!location) {
        return;
    }
    if (location->key) {
        halite_remote_free(location->transfer.remote);
        explicit_bzero(location->key, sizeof(*location->key));
    }
    halite_remote_free(location->plain);
    g_free(location->key);
    g_free(location->full_name);
    g_free(location);
}

GPtrArray *location_list(struct location *location, struct halite_error *err)
{
    g_autoptr(GPtrArray) names = halite_references_list(&location->transfer, NULL, err);

    return names && (names->len || halite_key_check(location->plain, location->key, false, err))
               ? g_steal_pointer(&names)
               : NULL;
}

static char *join(const GPtrArray *names)
{
    GString *text = g_string_new(NULL);

    for (guint i = 0; i < names->len; i++) {
        g_string_append_printf(text, "%s%s", i ? ", " : "", (const char *)names->pdata[i]);
    }
    return g_string_free(text, false);
}

GPtrArray *location_choose(struct location *location, const char *wanted, struct halite_error *err)
{
    g_autoptr(GPtrArray) all = location_list(location, err);
    g_autoptr(GPtrArray) chosen = g_ptr_array_new_with_free_func(g_free);

    if (!all) {
        return NULL;
    }
    FOR_EACH (const char, full_name, all) {
        g_autofree char *domain =
            g_strndup(full_name, (size_t)(strrchr(full_name, '@') - full_name));

        if (!wanted || g_str_equal(wanted, full_name) || g_str_equal(wanted, domain)) {
            g_ptr_array_add(chosen, g_strdup(full_name));
        }
    }
    g_autofree char *others = join(all);

    if (!all->len) {
        halite_error_set(
            err, HALITE_INVALID,
            "%s has no checkpoints; use the directory or URL that 'halite push' was given",
            location->plain->url);
    } else if (!chosen->len) {
        halite_error_set(err, HALITE_INVALID, "%s has no '%s'; its checkpoints are %s",
                         location->plain->url, wanted, others);
    }
    return chosen->len ? g_steal_pointer(&chosen) : NULL;
}

static bool choose_only(struct location *location, struct halite_error *err)
{
    g_autoptr(GPtrArray) all = location->full_name ? NULL : location_choose(location, NULL, err);
    g_autofree char *names = all ? join(all) : NULL;

    if (all && all->len > 1) {
        return halite_fail(err, HALITE_INVALID,
                           "name one checkpoint, as %s/DOMAIN@NAME; there are %s",
                           location->plain->url, names);
    }
    return location->full_name || (location->full_name = g_steal_pointer(&names));
}

struct halite_manifest *location_read_manifest(struct location *location, struct halite_error *err)
{
    if (!choose_only(location, err)) {
        return NULL;
    }
    struct halite_manifest *manifest =
        halite_reference_read(&location->transfer, location->full_name, err);

    /* This says why, and what there is instead. */
    if (!manifest && err->os_errno == ENOENT) {
        G_GNUC_UNUSED g_autoptr(GPtrArray) others =
            location_choose(location, location->full_name, err);
    }
    return manifest;
}

bool location_confirm(struct location *location, const struct halite_manifest *manifest,
                      struct halite_error *err)
{
    struct halite_reference reference;

    return halite_reference_get(&location->transfer, location->full_name, &reference, err) &&
           (halite_object_equal(&reference.manifest, &manifest->object) ||
            halite_fail(err, HALITE_IO, "%s has just been replaced; run the command again",
                        location->full_name));
}

bool location_find_cache(struct halite_cache *cache, bool may_add, struct halite_error *err)
{
    const char *directory = g_getenv("HALITE_CACHE_DIR"), *size = g_getenv("HALITE_CACHE_SIZE");

    *cache = (struct halite_cache){ directory && *directory ? directory : DEFAULT_CACHE,
                                    DEFAULT_CACHE_BYTES, may_add };
    if (size && *size && !parse_size(size, &cache->max_bytes)) {
        return halite_fail(err, HALITE_INVALID,
                           "HALITE_CACHE_SIZE must be a size such as 20G, not '%s'", size);
    }
    if (may_add && g_mkdir_with_parents(cache->directory, 0700) < 0) {
        progress_note("nothing is cached: cannot make %s: %s", cache->directory, g_strerror(errno));
    }
    halite_cache_purge(cache);
    return true;
}
