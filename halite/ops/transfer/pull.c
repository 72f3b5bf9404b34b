/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/transfer/pull.h"

#include <errno.h>

#include "halite/catalogue/image-file.h"
#include "halite/catalogue/integrity.h"
#include "halite/catalogue/suspects.h"
#include "halite/disk/stub.h"
#include "halite/job/interrupt.h"
#include "halite/job/progress.h"
#include "halite/ops/history/open.h"
#include "halite/ops/history/presence.h"
#include "halite/ops/merge/cleanup.h"
#include "halite/ops/merge/deferred.h"
#include "halite/ops/transfer/disk-job.h"
#include "halite/ops/transfer/images.h"

#define SECOND_COPY_PREFIX "pulled-"

enum {
    /* Within the limit of a name, with the prefix and a number. */
    MAX_STEM_BYTES = 110
};

/* A pull that was killed may have left a disk, under its name or under its temporary one. */
static void remove_leftovers(struct history *h)
{
    g_autofree char *directory = halite_disk_path(h->catalogue, NULL);
    g_autoptr(GDir) listing = g_dir_open(directory, 0, NULL);

    for (const char *name; listing && (name = g_dir_read_name(listing));) {
        g_autofree char *path = g_build_filename(directory, name, NULL);

        if (g_regex_match_simple("^\\.halite-[0-9a-f]{16}\\z", name, G_REGEX_RAW, 0)) {
            unlink(path);
        }
    }
    cleanup_after_job(h, NULL);
}

bool puller_is_local(const struct puller *puller)
{
    const struct halite_checkpoint *known =
        halite_catalogue_find(puller->history->catalogue, puller->id);

    return known && !images_are_index_only(known);
}

/* It was deleted here, and its clones have kept it. */
static bool undelete(const struct puller *puller, struct halite_error *err)
{
    const struct history *h = puller->history;

    return (halite_catalogue_check_name(h->catalogue, puller->name, err) &&
            deferred_replace(h, h->checkpoint, puller->name, err)) ||
           halite_fail_prefix(err, "%s", puller->full_name);
}

/* Waits for the disks that an earlier command has left to the service, which may have lost them. */
static bool complete_disks(const struct puller *puller, const struct halite_checkpoint *known,
                           struct halite_error *err)
{
    FOR_EACH (const struct halite_disk, disk, puller->disks == DISKS_PULL ? known->disks : NULL) {
        const struct halite_part *part =
            halite_manifest_find(puller->manifest, HALITE_PART_DISK, disk->target);
        g_autofree char *digest = part ? halite_digest_format(&part->digest) : NULL;
        const char *stub = halite_chain_find_stub(disk->layers);

        if ((stub && part && g_strcmp0(digest, disk->digest) == 0 &&
             !disk_job_renew(puller->history->root, puller->location, puller->manifest, part, stub,
                             false, err)) ||
            !halite_chain_await(disk->layers, err)) {
            return false;
        }
    }
    return true;
}

static bool add_checkpoint(const struct puller *puller, struct remote_memory *memory,
                           struct halite_error *err)
{
    struct import_request request = {
        .location = puller->location,
        .manifest = puller->manifest,
        .history = puller->history,
        .id = puller->id,
        .name = puller->name,
        .memory = memory,
        .disk_dir = puller->disk_dir,
        .trusts_definition = puller->trusts_definition,
        .disks = puller->disks,
        .notes = puller->notes,
    };

    return import_checkpoint(&request, err);
}

bool puller_fetch(struct puller *puller, struct remote_memory *memory, struct halite_error *err)
{
    struct history *h = puller->history;
    struct halite_checkpoint *known = halite_catalogue_find(h->catalogue, puller->id);
    struct images images = { &puller->location->transfer, puller->manifest, h->catalogue, known };

    h->checkpoint = NULL;
    if (!known && h->catalogue->claims->len) {
        remove_leftovers(h);
    }
    if (known ? complete_disks(puller, known, err) &&
                    (memory ? remote_memory_load(memory, err)
                            : !images_are_index_only(known) ||
                                  (images_fill(&images, err) &&
                                   halite_catalogue_commit(h->catalogue, err)))
              : add_checkpoint(puller, memory, err)) {
        h->checkpoint = halite_catalogue_find(h->catalogue, puller->id);
        return !h->checkpoint->is_deleted || undelete(puller, err);
    }
    if (halite_catalogue_reload(h->catalogue, IGNORE_ERROR)) {
        cleanup_after_job(h, NULL);
    }
    return halite_fail_prefix(err, "%s", puller->full_name);
}

static void deselect(struct puller *puller)
{
    history_free(TAKE(puller->history));
    halite_manifest_free(TAKE(puller->manifest));
    g_clear_pointer(&puller->id, g_free);
    g_clear_pointer(&puller->name, g_free);
    g_clear_pointer(&puller->full_name, g_free);
}

/* For a guest, as a restore would look. A pull may meet hundreds, and reads only doubtful ones. */
static bool check_local_copy(const struct puller *puller, const struct halite_checkpoint *known,
                             struct halite_error *err)
{
    const struct halite_catalogue *catalogue = puller->history->catalogue;
    bool is_read = puller->starts_guest || halite_suspects_have_any(catalogue, known);

    if (!checkpoint_check_presence(puller->connection, catalogue, known, err)) {
        return false;
    }
    if (known->memory) {
        g_autofree char *path = halite_memory_path(catalogue, known->memory);
        AUTO(image_file) *image =
            (images_are_index_only(known) ? image_file_open_index : image_file_open)(path, err);

        if (!image) {
            return false;
        }
    }
    FOR_EACH (const struct halite_disk, disk, known->disks) {
        is_read = is_read || !disk_data_seems_intact(disk);
    }
    return !is_read || integrity_check(catalogue, known, CHECK_QUICK, err);
}

static char *name_second_copy(const struct history *h, const char *first)
{
    g_autofree char *start = g_utf8_make_valid(first, (gssize)strnlen(first, MAX_STEM_BYTES));
    g_autofree char *stem = g_strconcat(SECOND_COPY_PREFIX, start, NULL);

    return history_unused_name(h, stem);
}

/*
 * A damaged copy stays as it is, since others may lie on it, and its files may yet come back. The
 * id of the second follows from that of the first, so that later commands go straight to it.
 */
static bool pass_over_damaged_copies(struct puller *puller, struct halite_error *err)
{
    const struct halite_catalogue *catalogue = puller->history->catalogue;

    for (;;) {
        const struct halite_checkpoint *known = halite_catalogue_find(catalogue, puller->id);
        g_autofree char *next_id = second_copy_id(puller->id);
        bool has_next = halite_catalogue_find(catalogue, next_id);

        if (!has_next && (!known || check_local_copy(puller, known, err))) {
            return true;
        }
        if (!interrupt_check(err)) {
            return false;
        }
        g_free(puller->id);
        g_free(puller->name);
        puller->id = TAKE(next_id);
        puller->name = name_second_copy(puller->history, puller->manifest->checkpoint->name);
        if (!has_next) {
            progress_note("this host's %s@%s cannot be restored: %s", catalogue->domain,
                          known->name, err->message);
            progress_note("it stays as it is, and the remote's is fetched as %s@%s",
                          catalogue->domain, puller->name);
        }
    }
}

/* It takes the manifest, and fails if that is NULL. */
static bool select_checkpoint(struct puller *puller, struct halite_manifest *manifest,
                              struct halite_error *err)
{
    deselect(puller);
    if (!(puller->manifest = manifest)) {
        return false;
    }
    puller->id = g_strdup(manifest->checkpoint->id);
    puller->name = g_strdup(manifest->checkpoint->name);
    puller->full_name = halite_manifest_full_name(manifest);
    puller->history =
        history_open_uuid(puller->connection, manifest->uuid, manifest->domain, HALITE_CHANGE, err);
    return (puller->history && pass_over_damaged_copies(puller, err)) ||
           halite_fail_prefix(err, "%s", puller->full_name);
}

void puller_free(struct puller *puller)
{
    if (puller) {
        deselect(puller);
        location_free(puller->location);
        g_clear_pointer(&puller->connection, virConnectClose);
        g_clear_pointer(&puller->notes, g_ptr_array_unref);
        free(puller->disk_dir);
        g_free(puller);
    }
}

static struct puller *puller_new(const char *uri, const char *url,
                                 const struct pull_options *options, struct halite_error *err)
{
    AUTO(puller) *puller = g_new0(struct puller, 1);

    puller->trusts_definition = options->trust_definition;
    puller->disks = options->disks;
    puller->notes = g_ptr_array_new_with_free_func(g_free);
    if (options->disk_dir && !(puller->disk_dir = realpath(options->disk_dir, NULL))) {
        return halite_fail_errno_null(err, errno, "cannot use --disk-dir %s", options->disk_dir);
    }
    return (puller->location = location_open(url, options->key_file, false, err)) &&
                   (puller->connection = virt_connect_local(uri, err))
               ? TAKE(puller)
               : NULL;
}

struct puller *puller_open(const char *uri, const char *url, const struct pull_options *options,
                           struct halite_error *err)
{
    AUTO(puller) *puller = puller_new(uri, url, options, err);

    if (!puller) {
        return NULL;
    }
    puller->starts_guest = true;
    return select_checkpoint(puller, location_read_manifest(puller->location, err), err)
               ? TAKE(puller)
               : NULL;
}

static bool pull_and_report(struct puller *puller, const struct pull_request *request,
                            struct halite_error *err)
{
    struct pull_result result = { puller->history, !puller_is_local(puller),
                                  .notes = puller->notes };

    puller->location->transfer.fetched_bytes = 0;
    g_ptr_array_set_size(puller->notes, 0);
    if (!puller_fetch(puller, NULL, err)) {
        return false;
    }
    result.fetched_bytes = puller->location->transfer.fetched_bytes;
    request->pulled(&result);
    return true;
}

bool pull_checkpoints(const struct pull_request *request, struct halite_error *err)
{
    AUTO(puller) *puller = puller_new(request->uri, request->url, &request->options, err);
    struct location *location = puller ? puller->location : NULL;

    if (puller) {
        g_autofree char *root = halite_catalogue_root(virt_is_session(puller->connection));

        puller->disks = DISKS_PULL;
        disk_jobs_rescue(root, location);
    }
    if (location && location->full_name && request->only) {
        return halite_fail(err, HALITE_INVALID,
                           "the URL names a checkpoint already; if '%s' is a folder, end it with "
                           "a slash",
                           location->full_name);
    }
    g_autoptr(GPtrArray) names =
        location ? location_choose(location, location->full_name ?: request->only, err) : NULL;

    if (!names) {
        return false;
    }
    /* Oldest first, so that each can build on its parent. */
    g_autoptr(GPtrArray) manifests = halite_references_read(&location->transfer, names, true);
    unsigned failure_count = names->len - manifests->len;

    while (manifests->len) {
        if (select_checkpoint(puller, g_ptr_array_steal_index(manifests, 0), err) &&
            pull_and_report(puller, request, err)) {
            continue;
        }
        if (err->code == HALITE_CANCELLED || names->len == 1) {
            return false;
        }
        progress_note("%s", err->message);
        failure_count++;
    }
    return !failure_count || (interrupt_check(err) &&
                              halite_fail(err, HALITE_IO, "%u of %u checkpoints were not pulled",
                                          failure_count, names->len));
}
