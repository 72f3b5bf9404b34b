/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/merge/deferred.h"

#include "halite/catalogue/memory.h"
#include "halite/job/service-socket.h"
#include "halite/ops/history/clone-list.h"
#include "halite/ops/history/dependents.h"
#include "halite/ops/merge/cleanup.h"
#include "halite/ops/merge/disk-source.h"

#define DELETED "deleted"

char *deferred_directory(const char *root)
{
    return g_build_filename(root, DELETED, NULL);
}

char *deferred_find_domain(const char *path)
{
    g_autoptr(json_object) item = json_object_from_file(path);
    const char *uuid = json_text(item, "domain");

    return g_uuid_string_is_valid(uuid) ? g_strdup(uuid) : NULL;
}

bool deferred_delete(const struct history *h, struct halite_checkpoint *checkpoint,
                     struct halite_error *err)
{
    g_autoptr(json_object) item = json_pair("domain", json_object_new_string(h->catalogue->uuid));

    if (!clone_list_write_item(h->connection, DELETED, checkpoint->id, item, err)) {
        return false;
    }
    halite_catalogue_mark_deleted(h->catalogue, checkpoint);
    return true;
}

bool deferred_replace(const struct history *h, struct halite_checkpoint *checkpoint,
                      const char *name, struct halite_error *err)
{
    struct halite_checkpoint *old = halite_catalogue_named(h->catalogue, name);
    char *copy = g_strdup(name);

    g_free(checkpoint->name);
    checkpoint->name = copy;
    checkpoint->is_deleted = false;
    return (!old || old == checkpoint || deferred_delete(h, old, err)) &&
           halite_catalogue_commit(h->catalogue, err);
}

bool deferred_is_needed(const struct history *h, const struct halite_checkpoint *checkpoint)
{
    if (!dependents_check_clones(h, checkpoint, IGNORE_ERROR)) {
        return true;
    }
    /* The overlays of ephemeral clones go first, or the layers beneath could not be merged. */
    FOR_EACH (const char, uuid, checkpoint->clones) {
        if (clone_list_settle(h->connection, uuid) != ENTRY_SETTLED) {
            return true;
        }
    }
    return !dependents_check_overlays(h, checkpoint, IGNORE_ERROR) ||
           dependents_have_saved_clone(h, checkpoint) || dependents_use_files(h, checkpoint);
}

bool deferred_drop(struct history *h)
{
    const GPtrArray *all = h->catalogue->checkpoints;
    guint count = all->len;

    for (guint i = count; i > 0; i--) {
        struct halite_checkpoint *checkpoint = all->pdata[i - 1];

        if (checkpoint->is_deleted && !deferred_is_needed(h, checkpoint)) {
            h->checkpoint = h->checkpoint == checkpoint ? NULL : h->checkpoint;
            disk_source_remember(h, checkpoint);
            halite_catalogue_remove(h->catalogue, checkpoint);
        }
    }
    return all->len < count;
}

void deferred_hand_over(const struct history *h, bool is_freed)
{
    g_autofree char *directory = deferred_directory(h->root);
    g_autoptr(GDir) items = g_dir_open(directory, 0, NULL);
    struct halite_error err;
    bool has_work = false;

    for (const char *name; items && (name = g_dir_read_name(items));) {
        g_autofree char *path = g_build_filename(directory, name, NULL);
        g_autofree char *id = g_strndup(name, strcspn(name, "."));
        g_autofree char *domain = deferred_find_domain(path);
        const struct halite_checkpoint *checkpoint = halite_catalogue_find(h->catalogue, id);

        if (g_strcmp0(domain, h->catalogue->uuid) != 0) {
            continue;
        }
        if (checkpoint ? checkpoint->is_deleted : !is_freed) {
            has_work = true;
        } else {
            unlink(path);
        }
    }
    if (has_work && !service_call(h->root, true, &err)) {
        progress_note(
            "%s; once the clones are gone, 'halite prune %s' frees their template's space",
            err.message, h->catalogue->domain);
    }
}

void deferred_collect(struct history *h)
{
    struct halite_error err;
    g_autofree char *id = h->checkpoint ? g_strdup(h->checkpoint->id) : NULL;
    /* A failure may have left changes that were never committed. */
    bool is_loaded = halite_catalogue_reload(h->catalogue, &err);

    h->checkpoint = halite_catalogue_find(h->catalogue, id);
    if (!is_loaded || !history_refresh(h, &err) ||
        (deferred_drop(h) && !halite_catalogue_commit(h->catalogue, &err))) {
        progress_note("cannot remove a deleted checkpoint: %s; run 'halite prune' to try again",
                      err.message);
        return;
    }
    bool has_ended = clone_list_release_disks(h);

    if (has_ended && !halite_catalogue_commit(h->catalogue, &err)) {
        progress_note("cannot remove the disks of '%s': %s", h->catalogue->domain, err.message);
        return;
    }
    bool is_freed = memory_free_unused(h->catalogue, &err);

    if (!is_freed && err.code != HALITE_CANCELLED) {
        progress_note("no data is lost, but not all unused space could be freed: %s; run 'halite "
                      "prune' to try again",
                      err.message);
    }
    bool is_clean = cleanup_after_job(h, NULL);

    if (has_ended && is_clean) {
        clone_list_remove_rest(h);
    }
    deferred_hand_over(h, is_clean && is_freed);
}
