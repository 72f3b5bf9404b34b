/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A checkpoint is gone once the record is committed without it. Freeing its space comes afterwards,
 * and can be left to a later command.
 */
#include "halite/ops/catalogue/delete.h"

#include <fnmatch.h>

#include "halite/catalogue/memory.h"
#include "halite/ops/history/dependents.h"
#include "halite/ops/history/open.h"
#include "halite/ops/history/report.h"
#include "halite/ops/merge/cleanup.h"
#include "halite/ops/merge/deferred.h"
#include "halite/ops/merge/disk-source.h"
#include "halite/ops/transfer/pulled-media.h"

static bool check_deletable(const struct history *h, const struct halite_checkpoint *checkpoint,
                            bool force, struct halite_error *err)
{
    return (force || dependents_check_clones(h, checkpoint, err)) &&
           dependents_check_definition(h, checkpoint, err);
}

/* Memory goes first, since merging disks needs room. */
static bool free_space(struct history *h, GPtrArray *notes, struct halite_error *err)
{
    struct halite_error later;
    bool is_memory_freed = memory_free_unused(h->catalogue, err);

    if (!cleanup_layers(h, notes, is_memory_freed ? err : &later) || !is_memory_freed) {
        halite_error_prefix(err, "no data is lost, but not all unused space could be freed");
        return halite_fail_advise(err, "run 'halite prune' to try again");
    }
    pulled_media_tidy(h);
    return true;
}

/* Does not commit. */
static bool remove_one(struct history *h, struct halite_checkpoint *checkpoint, bool force,
                       GPtrArray *notes, struct halite_error *err)
{
    struct halite_error why;

    if (!force && !dependents_check_overlays(h, checkpoint, &why)) {
        lines_add(notes, "The files of %s@%s stay for now: %s.", h->catalogue->domain,
                  checkpoint->name, why.message);
        return deferred_delete(h, checkpoint, err);
    }
    if (force && deferred_is_needed(h, checkpoint)) {
        lines_add(notes, "The files of %s@%s stay until its last clone is gone.",
                  h->catalogue->domain, checkpoint->name);
        return deferred_delete(h, checkpoint, err);
    }
    disk_source_remember(h, checkpoint);
    halite_catalogue_remove(h->catalogue, checkpoint);
    return true;
}

static bool remove_all(struct history *h, const struct delete_request *request,
                       const GPtrArray *chosen, json_object **result, struct halite_error *err)
{
    g_autoptr(GPtrArray) names = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GPtrArray) notes = g_ptr_array_new_with_free_func(g_free);
    uint64_t bytes = halite_catalogue_size_bytes(h->catalogue);
    bool dry_run = request->dry_run;

    FOR_EACH (struct halite_checkpoint, checkpoint, chosen) {
        g_ptr_array_add(names, g_strdup(checkpoint->name));
        if (!dry_run && !remove_one(h, checkpoint, request->force, notes, err)) {
            return false;
        }
    }
    h->checkpoint = NULL;
    bool is_freed = true;

    if (!dry_run) {
        deferred_drop(h);
        if (!halite_catalogue_commit(h->catalogue, err)) {
            return false;
        }
        is_freed = free_space(h, notes, err);
        deferred_hand_over(h, is_freed);
    }
    uint64_t left_bytes = halite_catalogue_size_bytes(h->catalogue);

    *result = report_start(h);
    delete_report(*result, dry_run, names, bytes - MIN(bytes, left_bytes));
    if (!dry_run) {
        json_add_texts(*result, "notes", notes);
    }
    return is_freed;
}

static enum halite_access access_for(const struct delete_request *request)
{
    return request->dry_run ? HALITE_PEEK : HALITE_CHANGE;
}

bool delete_checkpoints(const struct delete_request *request, char **operands, json_object **result,
                        struct halite_error *err)
{
    const char *first = operands[0], *at = strrchr(first, '@');

    if (strchr(first, '/')) {
        return remote_delete(request, operands, result, err);
    }
    if (!at) {
        return halite_fail(err, HALITE_INVALID, "name the checkpoint as %s@NAME; see 'halite list'",
                           first);
    }
    AUTO(history) *h = history_open(request->uri, first, access_for(request), err);
    g_autoptr(GPtrArray) chosen = g_ptr_array_new();
    size_t prefix_bytes = (size_t)(at - first) + 1;

    for (char **operand = operands; h && *operand; operand++) {
        if (strncmp(*operand, first, prefix_bytes) != 0) {
            return halite_fail(err, HALITE_INVALID,
                               "name the checkpoints of one domain at a time, each as %.*sNAME",
                               (int)prefix_bytes, first);
        }
        struct halite_checkpoint *checkpoint = history_find(h, *operand + prefix_bytes, err);

        if (!checkpoint || !check_deletable(h, checkpoint, request->force, err)) {
            return false;
        }
        if (!g_ptr_array_find(chosen, checkpoint, NULL)) {
            g_ptr_array_add(chosen, checkpoint);
        }
    }
    return h && remove_all(h, request, chosen, result, err);
}

static GPtrArray *find_expired(const struct history *h, const uint32_t *keep, const char *pattern)
{
    g_autoptr(GPtrArray) matching = g_ptr_array_new();
    g_autoptr(GTimeZone) zone = g_time_zone_new_local();
    struct halite_error why;

    for (guint i = 0; halite_retention_has_rule(keep) && i < h->catalogue->checkpoints->len; i++) {
        struct halite_checkpoint *checkpoint = h->catalogue->checkpoints->pdata[i];

        if (!checkpoint->is_deleted && fnmatch(pattern, checkpoint->name, 0) == 0) {
            g_ptr_array_add(matching, checkpoint);
        }
    }
    GPtrArray *expired = halite_retention_expired(matching, keep, zone);

    for (guint i = expired->len; i > 0; i--) {
        if (!check_deletable(h, expired->pdata[i - 1], false, &why)) {
            progress_note("%s", why.message);
            g_ptr_array_remove_index(expired, i - 1);
        }
    }
    return expired;
}

bool prune_checkpoints(const struct delete_request *request, const char *operand,
                       const uint32_t keep[static HALITE_RETENTION_RULES], json_object **result,
                       struct halite_error *err)
{
    const char *at = strrchr(operand, '@');

    if (strchr(operand, '/')) {
        return remote_prune(request, operand, keep, result, err);
    }
    g_autofree char *domain = g_strndup(operand, at ? (size_t)(at - operand) : strlen(operand));
    AUTO(history) *h = history_open_domain(request->uri, domain, access_for(request), err);
    g_autoptr(GPtrArray) expired = h ? find_expired(h, keep, at ? at + 1 : "*") : NULL;

    return h && remove_all(h, request, expired, result, err);
}
