/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A checkpoint is gone with its reference. Freeing its space can be left to a later command. */
#include "halite/cli/removal.h"

#include <fnmatch.h>

#include "halite/catalogue/retention.h"
#include "halite/cli/cli.h"
#include "halite/job/progress.h"
#include "halite/ops/history/report.h"
#include "halite/ops/transfer/location.h"
#include "halite/remote/reserve.h"
#include "halite/remote/sweep.h"
#include "halite/text/sizes.h"

static void tell_of_waiting(void)
{
    fflush(stdout);
    progress_note(
        "waiting for pushes or another delete there; one that was cut off counts for up to 15 "
        "minutes");
}

/* Where nothing shows that it is a remote, not even a lock is written. */
static struct halite_index *open_index(const struct domain_request *request,
                                       struct location *location, struct halite_error *err)
{
    g_autoptr(GPtrArray) labels = location_list(location, err);
    AUTO(halite_index) *index = labels ? halite_index_open(&location->transfer, NULL, err) : NULL;

    if (!index || request->dry_run ||
        !(index->is_identified ||
          (location->key && halite_key_is_noted(location->plain, location->key)))) {
        return TAKE(index);
    }
    halite_reserve_spend(location->transfer.remote);
    return halite_index_open(&location->transfer, tell_of_waiting, err);
}

/* With its last checkpoint, a place stops being a remote, and may be given another key. */
static bool conclude(struct location *location, struct halite_index *index,
                     struct halite_error *err)
{
    struct halite_remote *remote = location->transfer.remote;

    if (g_hash_table_size(index->entries) || index->deleted->len) {
        return halite_index_save(index, err);
    }
    return halite_lock_confirm(index->lock, err) && halite_reserve_remove(remote, err) &&
           halite_key_note(location->plain, location->key, false, err) &&
           remote->remove(remote, HALITE_INDEX, err);
}

static bool reclaim(struct location *location, struct halite_swept *swept, struct halite_error *err)
{
    struct halite_cache cache;
    AUTO(halite_lock) *lock =
        location_find_cache(&cache, false, err)
            ? halite_lock_take(&location->transfer, HALITE_LOCK_SWEEP, tell_of_waiting, err)
            : NULL;
    AUTO(halite_index) *index =
        lock ? halite_index_open(&location->transfer, tell_of_waiting, err) : NULL;
    bool is_swept =
        index && halite_sweep(index, lock, &cache, swept, err) && conclude(location, index, err);

    if (!is_swept) {
        halite_error_prefix(err, "not all space is free yet, with nothing lost");
        return halite_fail_advise(err, "'halite prune URL' tries again");
    }
    if (swept->leased_count) {
        progress_note(
            "a guest is still being restored from what was deleted, so that stays for now; "
            "'halite prune URL' frees it afterwards");
    }
    if (swept->foreign_count) {
        progress_note(
            "%u files that no checkpoint needs were left, since nothing shows that Halite "
            "wrote them",
            swept->foreign_count);
    }
    return true;
}

static bool remove_references(const struct domain_request *request, struct halite_index *index,
                              const GPtrArray *labels, struct halite_error *err)
{
    for (guint i = 0; i < labels->len; i++) {
        halite_index_retire(index, labels->pdata[i]);
    }
    if (index->lock && labels->len && !halite_index_save(index, err)) {
        return false;
    }
    for (guint i = 0; i < labels->len; i++) {
        if (index->lock && (!halite_lock_check(index->lock, err) ||
                            !halite_reference_remove(index->transfer, labels->pdata[i], err))) {
            return false;
        }
        if (!request->json) {
            say("%s %s/%s.", request->dry_run ? "Would delete" : "Deleted",
                index->transfer->remote->url, (const char *)labels->pdata[i]);
        }
    }
    if (!labels->len && !request->json) {
        say("No checkpoint is to be deleted.");
    }
    return true;
}

/* It frees the index, whose lock a push that the sweep waits for will want. */
static bool remove_all(const struct domain_request *request, struct location *location,
                       struct halite_index *index, const GPtrArray *labels,
                       struct halite_error *err)
{
    g_autoptr(json_object) result = json_object_new_object();
    struct halite_swept swept = { 0 };
    bool sweeps = index->lock, is_removed = remove_references(request, index, labels, err);

    halite_index_free(index);
    if (!is_removed) {
        return false;
    }
    bool is_reclaimed = !sweeps || reclaim(location, &swept, err);

    json_add_text(result, "url", location->plain->url);
    json_add_flag(result, "dry_run", request->dry_run);
    json_add_texts(result, "deleted", labels);
    if (!request->dry_run) {
        json_add_number(result, "freed_bytes", swept.freed_bytes);
    }
    if (request->json) {
        json_print(result);
    } else if (swept.freed_bytes) {
        say("Freed %s.", format_size(swept.freed_bytes).text);
    }
    return is_reclaimed;
}

/* All are checked before any is deleted. None need be readable, so that a damaged one can go. */
bool removal_delete(const struct domain_request *request, struct halite_error *err)
{
    AUTO(location) *location = location_open(request->operands[0], request->key_file, false, err);
    AUTO(halite_index) *index = location ? open_index(request, location, err) : NULL;
    g_autoptr(GPtrArray) doomed = g_ptr_array_new_with_free_func(g_free);
    g_autofree char *first_label = NULL,
                    *first_url = location_split(request->operands[0], &first_label);

    for (char **operand = request->operands; index && *operand; operand++) {
        g_autofree char *wanted = NULL, *url = location_split(*operand, &wanted);

        if (!wanted || !g_str_equal(url, first_url)) {
            return halite_fail(err, HALITE_INVALID,
                               "name the checkpoints of one place at a time, each as "
                               "%s/DOMAIN@NAME",
                               first_url);
        }
        if (!(index->is_identified || index->lock) ||
            !g_hash_table_contains(index->entries, wanted)) {
            return halite_fail(err, HALITE_INVALID, "%s has no '%s'; see 'halite list URL'",
                               location->plain->url, wanted);
        }
        if (!g_ptr_array_find_with_equal_func(doomed, wanted, g_str_equal, NULL)) {
            g_ptr_array_add(doomed, g_strdup(wanted));
        }
    }
    return index &&
           (halite_index_check_found(index, err) ||
            halite_fail_prefix(err, "nothing is deleted")) &&
           remove_all(request, location, TAKE(index), doomed, err);
}

/* Takes out of them those of the first one's domain and host, and adds the labels that no rule
 * keeps. */
static void expire_domain(const struct domain_request *request, GPtrArray *manifests,
                          GPtrArray *labels)
{
    const struct halite_manifest *first = manifests->pdata[0];
    g_autoptr(GPtrArray) checkpoints = g_ptr_array_new();
    g_autoptr(GTimeZone) zone = g_time_zone_new_local();
    guint left = 0;

    for (guint i = 0; i < manifests->len; i++) {
        struct halite_manifest *manifest = manifests->pdata[i];

        if (g_str_equal(manifest->uuid, first->uuid) &&
            g_str_equal(manifest->domain, first->domain) &&
            g_strcmp0(manifest->host, first->host) == 0) {
            g_ptr_array_add(checkpoints, manifest->checkpoint);
        } else {
            manifests->pdata[left++] = manifest;
        }
    }
    g_ptr_array_set_size(manifests, (int)left);
    g_autoptr(GPtrArray) expired = halite_retention_expired(checkpoints, request->keep, zone);

    for (guint i = 0; i < expired->len; i++) {
        const struct halite_checkpoint *checkpoint = expired->pdata[i];

        g_ptr_array_add(labels, g_strconcat(first->domain, "@", checkpoint->name, NULL));
    }
}

bool removal_prune(const struct domain_request *request, struct halite_error *err)
{
    AUTO(location) *location = location_open(request->operands[0], request->key_file, false, err);
    AUTO(halite_index) *index = location ? open_index(request, location, err) : NULL;
    g_autoptr(GPtrArray) matching = g_ptr_array_new(), left = g_ptr_array_new();
    g_autoptr(GPtrArray) doomed = g_ptr_array_new_with_free_func(g_free);

    if (index && !halite_index_check_complete(index, err)) {
        return halite_fail_prefix(err, "nothing is deleted");
    }
    g_autoptr(GPtrArray) all = index ? location_list(location, err) : NULL;

    if (!all) {
        return false;
    }
    for (guint i = 0; has_keep_rule(request) && i < all->len; i++) {
        if (fnmatch(location->label ?: "*", all->pdata[i], 0) == 0) {
            g_ptr_array_add(matching, all->pdata[i]);
        }
    }
    g_autoptr(GPtrArray) manifests =
        halite_references_read(&location->transfer, matching, report_failure);

    if (manifests->len < matching->len) {
        return halite_fail(err, HALITE_IO, "nothing is deleted, since not all dates can be read");
    }
    for (g_ptr_array_extend(left, manifests, NULL, NULL); left->len;) {
        expire_domain(request, left, doomed);
    }
    return remove_all(request, location, TAKE(index), doomed, err);
}
