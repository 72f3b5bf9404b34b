/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/store/transfer/references.h"

#include "halite/store/transfer/crew.h"

#define SUFFIX ".json"

enum {
    MAX_REFERENCE_BYTES = 4096
};

char *halite_manifest_label(const struct halite_manifest *manifest)
{
    return g_strconcat(manifest->domain, "@", manifest->checkpoint->name, NULL);
}

static char *key_of(const char *label)
{
    bool is_hidden = *label == '.';
    g_autofree char *escaped = g_uri_escape_string(label + is_hidden, "@", true);

    return g_strconcat(HALITE_REFERENCES "/", is_hidden ? "%2E" : "", escaped, SUFFIX, NULL);
}

static int compare_labels(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

GPtrArray *halite_references_list(struct halite_transfer *transfer, const char *domain,
                                  struct halite_error *err)
{
    g_autoptr(GPtrArray) names = transfer->remote->list(transfer->remote, HALITE_REFERENCES, err);

    if (!names) {
        return NULL;
    }
    GPtrArray *labels = g_ptr_array_new_with_free_func(g_free);

    for (guint i = 0; i < names->len; i++) {
        const char *name = ((struct halite_listed *)names->pdata[i])->name;
        g_autofree char *label = g_str_has_suffix(name, SUFFIX) && !strchr(name, '/')
                                     ? g_uri_unescape_segment(name, strrchr(name, '.'), NULL)
                                     : NULL;
        const char *at = label ? strrchr(label, '@') : NULL;

        if (at && (!domain || (g_str_has_prefix(label, domain) && label + strlen(domain) == at))) {
            g_ptr_array_add(labels, g_steal_pointer(&label));
        }
    }
    g_ptr_array_sort(labels, compare_labels);
    return labels;
}

static struct halite_manifest *follow(struct halite_transfer *transfer, const char *reference,
                                      const char *label, struct halite_error *err)
{
    struct halite_object object;
    g_autofree char *text = halite_reference_decode(reference, &object, err)
                                ? halite_object_fetch(transfer, &object, HALITE_MAX_TEXT_BYTES, err)
                                : NULL;
    AUTO(halite_manifest) *manifest = text ? halite_manifest_decode(text, err) : NULL;
    g_autofree char *found = manifest ? halite_manifest_label(manifest) : NULL;

    if (found && !g_str_equal(found, label)) {
        halite_error_set(err, HALITE_CORRUPT, "it holds %s; give the file that name again", found);
        return NULL;
    }
    if (manifest) {
        manifest->object = object;
    }
    return TAKE(manifest);
}

struct halite_manifest *halite_reference_read(struct halite_transfer *transfer, const char *label,
                                              struct halite_error *err)
{
    struct halite_remote *remote = transfer->remote;
    char text[MAX_REFERENCE_BYTES + 1] = "";
    g_autofree char *key = key_of(label);
    size_t length;

    if (!remote->get(remote, key, text, MAX_REFERENCE_BYTES, 0, &length, err)) {
        return NULL;
    }
    struct halite_manifest *manifest = follow(transfer, text, label, err);

    if (!manifest) {
        halite_error_prefix(err, "%s", key);
    }
    return manifest;
}

struct reading {
    struct halite_transfer *transfer;
    const GPtrArray *labels;
    GPtrArray *manifests;
    struct halite_error *failures;
};

static bool read_one(void *opaque, uint64_t index, G_GNUC_UNUSED struct halite_error *err)
{
    const struct reading *r = opaque;

    if (halite_transfer_step(r->transfer, NULL, 0, 0, &r->failures[index])) {
        r->manifests->pdata[index] =
            halite_reference_read(r->transfer, r->labels->pdata[index], &r->failures[index]);
    }
    return true;
}

static void manifest_free(void *manifest)
{
    halite_manifest_free(manifest);
}

static int compare_dates(const void *a, const void *b)
{
    uint64_t first = (*(struct halite_manifest *const *)a)->checkpoint->created_us;
    uint64_t second = (*(struct halite_manifest *const *)b)->checkpoint->created_us;

    return (first > second) - (first < second);
}

GPtrArray *halite_references_read(struct halite_transfer *transfer, const GPtrArray *labels,
                                  int (*report)(const struct halite_error *failure))
{
    g_autoptr(GPtrArray) found = g_ptr_array_new();
    g_autofree struct halite_error *failures = g_new(struct halite_error, labels->len);
    struct reading reading = { transfer, labels, found, failures };
    GPtrArray *manifests = g_ptr_array_new_with_free_func(manifest_free);
    struct halite_error never;

    g_ptr_array_set_size(found, (int)labels->len);
    halite_crew_run(transfer->remote->width, labels->len, read_one, &reading, &never);
    for (guint i = 0; i < labels->len; i++) {
        if (found->pdata[i]) {
            g_ptr_array_add(manifests, found->pdata[i]);
        } else if (report && failures[i].code != HALITE_CANCELLED) {
            report(&failures[i]);
        }
    }
    g_ptr_array_sort(manifests, compare_dates);
    return manifests;
}

bool halite_reference_remove(struct halite_transfer *transfer, const char *label,
                             struct halite_error *err)
{
    g_autofree char *key = key_of(label);

    return transfer->remote->remove(transfer->remote, key, err);
}

static bool holds(struct halite_remote *remote, const char *key, const char *reference)
{
    char text[MAX_REFERENCE_BYTES + 1] = "";
    struct halite_error ignored;

    return remote->get(remote, key, text, MAX_REFERENCE_BYTES, 0, &(size_t){ 0 }, &ignored) &&
           g_str_equal(text, reference);
}

bool halite_reference_write(struct halite_transfer *transfer, struct halite_lock *lock,
                            const struct halite_manifest *manifest, struct halite_error *err)
{
    g_autofree char *text = halite_manifest_encode(manifest);
    /* What could not be pulled must not seem to have been pushed. */
    AUTO(halite_manifest) *decoded = halite_manifest_decode(text, err);
    struct halite_object object;
    struct halite_error ignored;

    if (!decoded || !halite_object_send(transfer, text, strlen(text), &object, err)) {
        return false;
    }
    g_autofree char *label = halite_manifest_label(manifest);
    g_autofree char *key = key_of(label), *reference = halite_reference_encode(&object);

    /* One that was there has kept its objects from any sweep, and must not be taken back below. */
    if (holds(transfer->remote, key, reference)) {
        return true;
    }
    if (!halite_lock_confirm(lock, err) ||
        !halite_remote_put_bytes(transfer->remote, key, reference, strlen(reference), err)) {
        return false;
    }
    /* This process may have been stopped in between, for long enough to be swept. */
    if (!halite_lock_check(lock, err)) {
        halite_reference_remove(transfer, label, &ignored);
        return false;
    }
    return true;
}
