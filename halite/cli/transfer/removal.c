/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A checkpoint is gone with its reference. Freeing its space can be left to a later command. */
#include "halite/cli/transfer/removal.h"

#include <fnmatch.h>

#include "halite/cli/history/report.h"
#include "halite/cli/image/progress-bar.h"
#include "halite/cli/image/sizes.h"
#include "halite/cli/transfer/site.h"
#include "halite/store/retention.h"
#include "halite/store/transfer/sweep.h"

static void tell_of_waiting(void)
{
    fflush(stdout);
    say_note("waiting for pushes to end, before space is freed; 'halite prune URL' can do that "
             "later instead");
}

static bool reclaim(struct site *site, struct halite_swept *swept, struct halite_error *err)
{
    AUTO(halite_lock) *lock =
        halite_lock_take(&site->transfer, HALITE_LOCK_SWEEP, tell_of_waiting, err);
    bool is_swept = lock && halite_sweep(&site->transfer, lock, swept, err) &&
                    (!swept->is_empty || halite_key_note(site->plain, site->key, false, err));

    progress_bar_clear();
    if (!is_swept) {
        halite_error_prefix(err, "not all space is free yet, with nothing lost");
        return halite_fail_advise(err, "'halite prune URL' tries again");
    }
    return true;
}

static bool remove_all(const struct domain_request *request, struct site *site,
                       const GPtrArray *labels, struct halite_error *err)
{
    g_autoptr(json_object) result = json_object_new_object();
    struct halite_swept swept = { 0 };

    for (guint i = 0; i < labels->len; i++) {
        if (!request->dry_run && !halite_reference_remove(&site->transfer, labels->pdata[i], err)) {
            return false;
        }
        if (!request->json) {
            say("%s %s/%s.", request->dry_run ? "Would delete" : "Deleted", site->plain->url,
                (const char *)labels->pdata[i]);
        }
    }
    if (!labels->len && !request->json) {
        say("No checkpoint is to be deleted.");
    }
    bool is_reclaimed = request->dry_run || reclaim(site, &swept, err);

    json_add_text(result, "url", site->plain->url);
    json_add_flag(result, "dry_run", request->dry_run);
    report_texts(result, "deleted", labels);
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

/* All are checked before any is deleted. None is read, so that a damaged one can go. */
bool removal_delete(const struct domain_request *request, struct halite_error *err)
{
    AUTO(site) *site = site_open(request->operands[0], request->key_file, false, err);
    g_autoptr(GPtrArray) all = site ? site_list(site, err) : NULL;
    g_autoptr(GPtrArray) doomed = g_ptr_array_new_with_free_func(g_free);
    g_autofree char *first_label = NULL,
                    *first_url = site_split(request->operands[0], &first_label);

    for (char **operand = request->operands; all && *operand; operand++) {
        g_autofree char *wanted = NULL, *url = site_split(*operand, &wanted);

        if (!wanted || !g_str_equal(url, first_url)) {
            return halite_fail(err, HALITE_INVALID,
                               "name the checkpoints of one place at a time, each as "
                               "%s/DOMAIN@NAME",
                               first_url);
        }
        if (!g_ptr_array_find_with_equal_func(all, wanted, g_str_equal, NULL)) {
            return halite_fail(err, HALITE_INVALID, "%s has no '%s'; see 'halite list URL'",
                               site->plain->url, wanted);
        }
        if (!g_ptr_array_find_with_equal_func(doomed, wanted, g_str_equal, NULL)) {
            g_ptr_array_add(doomed, g_strdup(wanted));
        }
    }
    return all && remove_all(request, site, doomed, err);
}

/* Takes the first manifest's domain out of them, and adds the labels that no rule keeps. */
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
            g_str_equal(manifest->domain, first->domain)) {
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
    AUTO(site) *site = site_open(request->operands[0], request->key_file, false, err);
    g_autoptr(GPtrArray) all = site ? site_list(site, err) : NULL;
    g_autoptr(GPtrArray) matching = g_ptr_array_new(), left = g_ptr_array_new();
    g_autoptr(GPtrArray) doomed = g_ptr_array_new_with_free_func(g_free);

    if (!all) {
        return false;
    }
    for (guint i = 0; has_keep_rule(request) && i < all->len; i++) {
        if (fnmatch(site->label ?: "*", all->pdata[i], 0) == 0) {
            g_ptr_array_add(matching, all->pdata[i]);
        }
    }
    g_autoptr(GPtrArray) manifests =
        halite_references_read(&site->transfer, matching, report_failure);

    if (manifests->len < matching->len) {
        return halite_fail(err, HALITE_IO, "nothing is deleted, since not all dates can be read");
    }
    for (g_ptr_array_extend(left, manifests, NULL, NULL); left->len;) {
        expire_domain(request, left, doomed);
    }
    return remove_all(request, site, doomed, err);
}
