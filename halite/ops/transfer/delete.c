/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A checkpoint is gone with its reference. Freeing its space can be left to a later command. */
#include "halite/ops/transfer/delete.h"

#include <fnmatch.h>

#include "halite/catalogue/catalogue.h"
#include "halite/catalogue/retention.h"
#include "halite/ops/transfer/disk-job.h"
#include "halite/remote/holds.h"
#include "halite/remote/sweep.h"

/* Where nothing shows that it is a remote, not even a lock is written. */
static struct halite_index *open_index(const struct delete_request *request,
                                       struct location *location, struct halite_error *err)
{
    g_autoptr(GPtrArray) names = location_list(location, err);
    AUTO(halite_index) *index = names ? halite_index_open(&location->transfer, false, err) : NULL;

    if (!index || request->dry_run ||
        !(index->is_identified ||
          (location->key && halite_key_is_recorded(location->plain, location->key)))) {
        return TAKE(index);
    }
    halite_spare_space_release(location->transfer.remote);
    return halite_index_open(&location->transfer, true, err);
}

/* With its last checkpoint it stops being a remote, and may be given another key. */
static bool save_or_remove_index(struct location *location, struct halite_index *index,
                                 struct halite_error *err)
{
    struct halite_remote *remote = location->transfer.remote;

    if (g_hash_table_size(index->entries) || index->deleted->len) {
        return halite_index_save(index, err);
    }
    return halite_lock_confirm(index->lock, err) && halite_spare_space_remove(remote, err) &&
           halite_key_record(location->plain, location->key, false, err) &&
           remote->remove(remote, HALITE_INDEX, err);
}

static bool free_space(struct location *location, struct halite_sweep_result *swept,
                       struct halite_error *err)
{
    struct halite_cache cache;
    AUTO(halite_lock) *lock = location_find_cache(&cache, false, err)
                                  ? halite_lock_take(&location->transfer, HALITE_LOCK_SWEEP, err)
                                  : NULL;
    AUTO(halite_index) *index = lock ? halite_index_open(&location->transfer, true, err) : NULL;
    bool is_swept = index && halite_sweep(index, lock, &cache, swept, err) &&
                    save_or_remove_index(location, index, err);

    if (!is_swept) {
        halite_error_prefix(err,
                            "not all space could be freed, though no other checkpoint is harmed");
        return halite_fail_advise(err, "'halite prune URL' tries again");
    }
    if (swept->leased_count) {
        progress_note(
            "a guest is still being restored from a deleted checkpoint, so its data stays for now; "
            "'halite prune URL' frees it afterwards. 'halite list URL' shows which hosts hold a "
            "disk");
    }
    if (swept->foreign_count) {
        progress_note(
            "%u files that no checkpoint needs were left, since nothing shows that Halite "
            "wrote them",
            swept->foreign_count);
    }
    return true;
}

static bool remove_references(struct halite_index *index, const GPtrArray *names,
                              struct halite_error *err)
{
    FOR_EACH (char, name, names) {
        halite_index_mark_deleted(index, name);
    }
    if (names->len && !halite_index_save(index, err)) {
        return false;
    }
    FOR_EACH (char, name, names) {
        if (!halite_lock_check(index->lock, err) ||
            !halite_reference_remove(index->transfer, name, err)) {
            return false;
        }
    }
    return true;
}

void delete_report(json_object *result, bool dry_run, const GPtrArray *names, uint64_t freed_bytes)
{
    json_add_flag(result, "dry_run", dry_run);
    json_add_texts(result, "deleted", names);
    if (!dry_run) {
        json_add_number(result, "freed_bytes", freed_bytes);
    }
}

/* It frees the index, whose lock a push that the sweep waits for will want. */
static bool remove_all(const struct delete_request *request, struct location *location,
                       struct halite_index *index, GPtrArray *names, json_object **result,
                       struct halite_error *err)
{
    struct halite_sweep_result swept = { 0 };
    bool writes = index->lock, is_removed = !writes || remove_references(index, names, err);

    halite_index_free(index);
    if (!is_removed) {
        return false;
    }
    bool is_freed = !writes || free_space(location, &swept, err);

    *result = json_object_new_object();
    json_add_text(*result, "url", location->plain->url);
    delete_report(*result, request->dry_run, names, swept.freed_bytes);
    return is_freed;
}

/* None need be readable, so that a damaged one can go. */
bool remote_delete(const struct delete_request *request, char **urls, json_object **result,
                   struct halite_error *err)
{
    AUTO(location) *location = location_open(urls[0], request->key_file, false, err);
    AUTO(halite_index) *index = location ? open_index(request, location, err) : NULL;
    g_autoptr(GPtrArray) chosen = g_ptr_array_new_with_free_func(g_free);
    g_autofree char *first_full_name = NULL, *first_url = location_split(urls[0], &first_full_name);

    for (char **operand = urls; index && *operand; operand++) {
        g_autofree char *wanted = NULL, *url = location_split(*operand, &wanted);

        if (!wanted || !g_str_equal(url, first_url)) {
            return halite_fail(err, HALITE_INVALID,
                               "name the checkpoints of one remote at a time, each as "
                               "%s/DOMAIN@NAME",
                               first_url);
        }
        if (!(index->is_identified || index->lock) ||
            !g_hash_table_contains(index->entries, wanted)) {
            return halite_fail(err, HALITE_INVALID, "%s has no '%s'; see 'halite list %s'",
                               location->plain->url, wanted, location->plain->url);
        }
        if (!g_ptr_array_find_with_equal_func(chosen, wanted, g_str_equal, NULL)) {
            g_ptr_array_add(chosen, g_strdup(wanted));
        }
    }
    return index &&
           (halite_index_check_found(index, err) ||
            halite_fail_prefix(err, "nothing is deleted")) &&
           remove_all(request, location, TAKE(index), chosen, result, err);
}

/* Takes out of them those of the first one's domain and host, and adds the full names that no rule
 * keeps. */
static void expire_domain(const uint32_t *keep, GPtrArray *manifests, GPtrArray *names)
{
    const struct halite_manifest *first = manifests->pdata[0];
    g_autoptr(GPtrArray) checkpoints = g_ptr_array_new();
    g_autoptr(GTimeZone) zone = g_time_zone_new_local();
    guint left = 0;

    FOR_EACH (struct halite_manifest, manifest, manifests) {
        if (g_str_equal(manifest->uuid, first->uuid) &&
            g_str_equal(manifest->domain, first->domain) &&
            g_strcmp0(manifest->host, first->host) == 0) {
            g_ptr_array_add(checkpoints, manifest->checkpoint);
        } else {
            manifests->pdata[left++] = manifest;
        }
    }
    g_ptr_array_set_size(manifests, (int)left);
    g_autoptr(GPtrArray) expired = halite_retention_expired(checkpoints, keep, zone);

    FOR_EACH (const struct halite_checkpoint, checkpoint, expired) {
        g_ptr_array_add(names, g_strconcat(first->domain, "@", checkpoint->name, NULL));
    }
}

static int is_hold_called(const void *hold, const void *name)
{
    return g_str_equal(((const struct halite_listed *)hold)->name, name);
}

/* Checks all before it releases any. */
static bool release_holds(const struct delete_request *request, struct location *location,
                          struct halite_error *err)
{
    g_autofree char *root = halite_catalogue_root(geteuid() != 0);
    g_autoptr(GPtrArray) holds = halite_holds_list(&location->transfer, err);

    for (const char *const *name = request->released_holds; holds && *name; name++) {
        if (!g_ptr_array_find_with_equal_func(holds, *name, is_hold_called, NULL)) {
            return halite_fail(err, HALITE_INVALID, "%s has no hold '%s'; see 'halite list %s'",
                               location->plain->url, *name, location->plain->url);
        }
        if (!disk_jobs_check_hold_is_idle(root, location, *name, err)) {
            return false;
        }
    }
    for (const char *const *name = request->released_holds; holds && *name; name++) {
        if (!request->dry_run && !halite_hold_remove(&location->transfer, *name, err)) {
            return false;
        }
    }
    return holds;
}

bool remote_prune(const struct delete_request *request, const char *url, const uint32_t *keep,
                  json_object **result, struct halite_error *err)
{
    AUTO(location) *location = location_open(url, request->key_file, false, err);
    AUTO(halite_index) *index = location ? open_index(request, location, err) : NULL;
    g_autoptr(GPtrArray) matching = g_ptr_array_new(), left = g_ptr_array_new();
    g_autoptr(GPtrArray) chosen = g_ptr_array_new_with_free_func(g_free);

    if (index && !halite_index_check_complete(index, err)) {
        return halite_fail_prefix(err, "nothing is deleted");
    }
    g_autoptr(GPtrArray) all = index ? location_list(location, err) : NULL;

    if (!all) {
        return false;
    }
    for (guint i = 0; halite_retention_has_rule(keep) && i < all->len; i++) {
        if (fnmatch(location->full_name ?: "*", all->pdata[i], 0) == 0) {
            g_ptr_array_add(matching, all->pdata[i]);
        }
    }
    g_autoptr(GPtrArray) manifests = halite_references_read(&location->transfer, matching, true);

    if (manifests->len < matching->len) {
        return halite_fail(err, HALITE_IO,
                           "nothing is deleted, since the checkpoints above cannot be read; push "
                           "them again with --force, or delete them by name");
    }
    FOR_EACH (struct halite_manifest, manifest, manifests) {
        if (!request->uuid || (g_str_equal(manifest->uuid, request->uuid) &&
                               g_strcmp0(manifest->host, request->host) == 0)) {
            g_ptr_array_add(left, manifest);
        }
    }
    while (left->len) {
        expire_domain(keep, left, chosen);
    }
    return (!request->released_holds || release_holds(request, location, err)) &&
           remove_all(request, location, TAKE(index), chosen, result, err);
}
