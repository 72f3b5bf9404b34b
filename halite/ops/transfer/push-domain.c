/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The catalogue is locked for one checkpoint at a time, so that other commands get their turn. */
#include "halite/ops/transfer/push-domain.h"

#include <fnmatch.h>

#include "halite/catalogue/retention.h"
#include "halite/ops/history/open.h"
#include "halite/ops/history/report.h"
#include "halite/ops/transfer/images.h"
#include "halite/ops/transfer/import.h"
#include "halite/ops/transfer/location.h"

bool push_names_domain(const struct push_request *request)
{
    const char *text = request->checkpoint;

    if (strchr(text, '/') || g_str_equal(text, "-") || g_file_test(text, G_FILE_TEST_IS_REGULAR)) {
        return false;
    }
    g_autoptr(virDomain) domain =
        strchr(text, '@') ? virt_open_domain(request->uri, text, IGNORE_ERROR) : NULL;

    return domain || !strchr(text, '@');
}

static int compare_dates(const void *a, const void *b)
{
    uint64_t first = (*(struct halite_checkpoint *const *)a)->created_us;
    uint64_t second = (*(struct halite_checkpoint *const *)b)->created_us;

    return (first > second) - (first < second);
}

static bool is_selected(const struct push_selection *selection,
                        const struct halite_checkpoint *checkpoint)
{
    return !checkpoint->is_deleted &&
           (!selection || fnmatch(selection->pattern, checkpoint->name, 0) == 0);
}

static const struct halite_checkpoint *find_newest(const struct history *h,
                                                   const struct push_selection *selection)
{
    const struct halite_checkpoint *newest = NULL;

    FOR_EACH (const struct halite_checkpoint, checkpoint, h->catalogue->checkpoints) {
        newest = is_selected(selection, checkpoint) ? checkpoint : newest;
    }
    return newest;
}

/* One that was restored from another bucket has its memory there, and would fail every run. */
static bool is_left_out(const struct history *h, const struct push_selection *selection,
                        const struct halite_checkpoint *checkpoint)
{
    return selection && images_are_index_only(checkpoint) &&
           checkpoint != find_newest(h, selection);
}

/* Without this, what the remote's rules have deleted would be sent again by every run. */
static void drop_expired(const struct history *h, struct push_selection *selection,
                         const GPtrArray *manifests, GPtrArray *lacking)
{
    g_autoptr(GPtrArray) all = g_ptr_array_copy(lacking, NULL, NULL);
    g_autofree char *host = push_identify_host(h->connection);
    g_autoptr(GTimeZone) zone = g_time_zone_new_local();

    FOR_EACH (const struct halite_manifest, manifest, manifests) {
        if (g_str_equal(manifest->uuid, h->catalogue->uuid) &&
            g_strcmp0(manifest->host, host) == 0 && is_selected(selection, manifest->checkpoint)) {
            g_ptr_array_add(all, manifest->checkpoint);
        }
    }
    g_ptr_array_sort(all, compare_dates);
    g_autoptr(GPtrArray) expired = halite_retention_expired(all, selection->keep, zone);
    const struct halite_checkpoint *newest = find_newest(h, selection);

    FOR_EACH (struct halite_checkpoint, checkpoint, expired) {
        if (newest && g_str_equal(checkpoint->id, newest->id)) {
            selection->is_newest_expired = true;
        } else {
            g_ptr_array_remove(lacking, checkpoint);
        }
    }
}

/* One whose manifest cannot be read counts as lacking, and so is repaired. */
static GPtrArray *find_lacking(const struct history *h, struct location *location,
                               struct push_selection *selection, bool resends,
                               struct halite_error *err)
{
    g_autoptr(GPtrArray) names =
        halite_references_list(&location->transfer, h->catalogue->domain, err);

    if (!names || (!names->len && !halite_key_check(location->plain, location->key, true, err))) {
        return NULL;
    }
    g_autoptr(GPtrArray) manifests = halite_references_read(&location->transfer, names, false);
    g_autoptr(GHashTable) there = g_hash_table_new(g_str_hash, g_str_equal); /* Ids by name. */
    g_autoptr(GHashTable) copies = string_set_new();
    GPtrArray *lacking = g_ptr_array_new();

    FOR_EACH (const struct halite_manifest, manifest, manifests) {
        g_hash_table_insert(there, manifest->checkpoint->name, manifest->checkpoint->id);
        g_hash_table_add(copies, second_copy_id(manifest->checkpoint->id));
    }
    FOR_EACH (struct halite_checkpoint, checkpoint, h->catalogue->checkpoints) {
        bool is_there =
            g_hash_table_contains(copies, checkpoint->id) ||
            g_strcmp0(g_hash_table_lookup(there, checkpoint->name), checkpoint->id) == 0;

        if (is_selected(selection, checkpoint) && !is_left_out(h, selection, checkpoint) &&
            (resends || !is_there)) {
            g_ptr_array_add(lacking, checkpoint);
        }
    }
    if (selection && halite_retention_has_rule(selection->keep)) {
        drop_expired(h, selection, manifests, lacking);
    }
    return lacking;
}

static bool push_one(const struct push_request *request, const struct history *h, const char *name,
                     json_object *result, struct halite_error *err)
{
    g_autofree char *reference = g_strconcat(h->catalogue->uuid, "@", name, NULL);
    struct push_request one = *request;

    one.checkpoint = reference;
    json_object *pushed = push_checkpoint(&one, err);

    if (!pushed) {
        return err->code != HALITE_CANCELLED &&
               halite_fail_prefix(err, "cannot push %s@%s", h->catalogue->domain, name);
    }
    json_add_number(result, "sent_bytes",
                    json_count(result, "sent_bytes") + json_count(pushed, "sent_bytes"));
    json_object_array_add(json_object_object_get(result, "checkpoints"), pushed);
    return true;
}

static bool has_any(const struct halite_catalogue *catalogue)
{
    FOR_EACH (const struct halite_checkpoint, checkpoint, catalogue->checkpoints) {
        if (!checkpoint->is_deleted) {
            return true;
        }
    }
    return false;
}

bool push_domain(const struct push_request *request, struct push_selection *selection,
                 json_object **result, struct halite_error *err)
{
    AUTO(history) *h = history_open_domain(request->uri, request->checkpoint, HALITE_PEEK, err);

    if (h && !h->connection) {
        return false;
    }
    if (h && !selection && !has_any(h->catalogue)) {
        return halite_fail(err, HALITE_INVALID,
                           "'%s' has no checkpoints to push; take one with 'halite checkpoint'",
                           h->catalogue->domain);
    }
    AUTO(location) *location = h ? location_open(request->url, request->key_file, true, err) : NULL;
    g_autoptr(GPtrArray) lacking =
        location ? find_lacking(h, location, selection, request->force, err) : NULL;
    bool has_failed = false, may_be_down = false;

    if (!lacking) {
        return false;
    }
    *result = report_start(h);
    json_add_text(*result, "url", location->transfer.remote->url);
    json_add_number(*result, "sent_bytes", 0);
    json_add_array(*result, "checkpoints");
    FOR_EACH (const struct halite_checkpoint, checkpoint, lacking) {
        struct halite_error why;

        /* A remote that is down would take as long to fail for each. */
        if ((may_be_down && checkpoint != lacking->pdata[lacking->len - 1]) ||
            push_one(request, h, checkpoint->name, *result, &why)) {
            continue;
        }
        if (has_failed) {
            progress_note("%s", err->message);
        }
        has_failed = true;
        *err = why;
        may_be_down = why.code == HALITE_IO && !why.os_errno;
        if (why.code == HALITE_CANCELLED) {
            break;
        }
    }
    return !has_failed;
}
