/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/references.h"

#include "halite/job/parallel-for.h"

#define SUFFIX ".json"
/* Syncthing's and ownCloud's. Other programs' copies have characters that we would escape. */
#define CONFLICT_COPY "(\\.sync-|_)conflict-[0-9]{8}-[0-9]{6}[^@]*\\z"

enum {
    MAX_REFERENCE_BYTES = 4096
};

char *halite_manifest_full_name(const struct halite_manifest *manifest)
{
    return g_strconcat(manifest->domain, "@", manifest->checkpoint->name, NULL);
}

static char *key_of(const char *full_name)
{
    bool is_hidden = *full_name == '.';
    g_autofree char *escaped = g_uri_escape_string(full_name + is_hidden, "@", true);

    return g_strconcat(HALITE_REFERENCES "/", is_hidden ? "%2E" : "", escaped, SUFFIX, NULL);
}

/* NULL unless a push would give a reference just that name. */
static char *full_name_of(const char *name)
{
    g_autofree char *full_name = g_str_has_suffix(name, SUFFIX)
                                     ? g_uri_unescape_segment(name, strrchr(name, '.'), "/")
                                     : NULL;
    g_autofree char *key =
        full_name && g_utf8_validate(full_name, -1, NULL) ? key_of(full_name) : NULL;

    return key && g_str_equal(key + strlen(HALITE_REFERENCES "/"), name) &&
                   strchr(full_name, '@') &&
                   !(strstr(full_name, "conflict-") &&
                     g_regex_match_simple(CONFLICT_COPY, full_name, 0, 0))
               ? g_steal_pointer(&full_name)
               : NULL;
}

GPtrArray *halite_references_list_other_files(struct halite_transfer *transfer,
                                              struct halite_error *err)
{
    g_autoptr(GPtrArray) files = transfer->remote->list(transfer->remote, HALITE_REFERENCES, err);
    GPtrArray *keys = files ? g_ptr_array_new_with_free_func(g_free) : NULL;

    FOR_EACH (const struct halite_listed, file, files) {
        g_autofree char *full_name = full_name_of(file->name);

        if (!full_name) {
            g_ptr_array_add(keys, g_strconcat(HALITE_REFERENCES "/", file->name, NULL));
        }
    }
    return keys;
}

GPtrArray *halite_references_list(struct halite_transfer *transfer, const char *domain,
                                  struct halite_error *err)
{
    g_autoptr(GPtrArray) files = transfer->remote->list(transfer->remote, HALITE_REFERENCES, err);

    if (!files) {
        return NULL;
    }
    GPtrArray *names = g_ptr_array_new_with_free_func(g_free);

    FOR_EACH (const struct halite_listed, file, files) {
        g_autofree char *full_name = full_name_of(file->name);
        const char *at = full_name ? strrchr(full_name, '@') : NULL;

        if (at && (!domain ||
                   (g_str_has_prefix(full_name, domain) && full_name + strlen(domain) == at))) {
            g_ptr_array_add(names, g_steal_pointer(&full_name));
        }
    }
    g_ptr_array_sort(names, compare_strings);
    return names;
}

bool halite_reference_get_key(struct halite_transfer *transfer, const char *key,
                              struct halite_reference *reference, struct halite_error *err)
{
    g_autofree char *text = halite_remote_get_text(transfer->remote, key, MAX_REFERENCE_BYTES, err);

    return text &&
           (halite_reference_decode(text, reference, err) || halite_fail_prefix(err, "%s", key));
}

bool halite_reference_get(struct halite_transfer *transfer, const char *full_name,
                          struct halite_reference *reference, struct halite_error *err)
{
    g_autofree char *key = key_of(full_name);

    return halite_reference_get_key(transfer, key, reference, err);
}

struct halite_stored halite_reference_stat(struct halite_transfer *transfer, const char *full_name)
{
    g_autofree char *key = key_of(full_name);
    struct halite_stored stored;

    return transfer->remote->has(transfer->remote, key, &stored, IGNORE_ERROR)
               ? stored
               : (struct halite_stored){ 0 };
}

struct halite_manifest *halite_reference_read(struct halite_transfer *transfer,
                                              const char *full_name, struct halite_error *err)
{
    g_autofree char *key = key_of(full_name);
    struct halite_reference reference;

    if (!halite_reference_get_key(transfer, key, &reference, err)) {
        return NULL;
    }
    AUTO(halite_manifest) *manifest = halite_manifest_fetch(transfer, &reference.manifest, err);
    g_autofree char *found = manifest ? halite_manifest_full_name(manifest) : NULL;

    if (found && g_str_equal(found, full_name)) {
        return TAKE(manifest);
    }
    if (found) {
        halite_error_set(
            err, HALITE_CORRUPT,
            "this file has been renamed, and is the reference to %s; give it that name again",
            found);
    }
    return halite_fail_prefix_null(err, "%s", key);
}

struct reading {
    struct halite_transfer *transfer;
    const GPtrArray *names;
    GPtrArray *manifests;
    struct halite_error *failures;
};

static bool read_one(void *opaque, uint64_t index, G_GNUC_UNUSED struct halite_error *err)
{
    const struct reading *r = opaque;

    if (halite_transfer_step(r->transfer, NULL, 0, 0, &r->failures[index])) {
        r->manifests->pdata[index] =
            halite_reference_read(r->transfer, r->names->pdata[index], &r->failures[index]);
    }
    return true;
}

static int compare_dates(const void *a, const void *b)
{
    uint64_t first = (*(struct halite_manifest *const *)a)->checkpoint->created_us;
    uint64_t second = (*(struct halite_manifest *const *)b)->checkpoint->created_us;

    return (first > second) - (first < second);
}

GPtrArray *halite_references_read(struct halite_transfer *transfer, const GPtrArray *names,
                                  bool notes_failures)
{
    g_autoptr(GPtrArray) found = g_ptr_array_new();
    g_autofree struct halite_error *failures = g_new(struct halite_error, names->len);
    struct reading reading = { transfer, names, found, failures };
    GPtrArray *manifests = halite_manifests_new();
    struct halite_error never;

    g_ptr_array_set_size(found, (int)names->len);
    halite_parallel_for(transfer->remote->width, names->len, read_one, &reading, &never);
    for (guint i = 0; i < names->len; i++) {
        if (found->pdata[i]) {
            g_ptr_array_add(manifests, found->pdata[i]);
        } else if (notes_failures && failures[i].code != HALITE_CANCELLED) {
            progress_note("%s", failures[i].message);
        }
    }
    g_ptr_array_sort(manifests, compare_dates);
    return manifests;
}

bool halite_reference_remove(struct halite_transfer *transfer, const char *full_name,
                             struct halite_error *err)
{
    g_autofree char *key = key_of(full_name);

    return transfer->remote->remove(transfer->remote, key, err);
}

bool halite_reference_put(struct halite_transfer *transfer, const char *full_name,
                          const struct halite_object *manifest, struct halite_error *err)
{
    g_autofree char *key = key_of(full_name), *text = halite_reference_encode(manifest);

    return halite_remote_put_bytes(transfer->remote, key, text, strlen(text), err);
}
