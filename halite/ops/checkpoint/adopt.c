/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/checkpoint/adopt.h"

#include <errno.h>
#include <sys/stat.h>

#include "halite/catalogue/image-file.h"
#include "halite/catalogue/memory.h"
#include "halite/ops/history/cookie.h"
#include "halite/ops/history/open.h"
#include "halite/ops/history/report.h"
#include "halite/ops/merge/cleanup.h"
#include "halite/read/verify.h"

static const char *first_disk_of(const struct halite_checkpoint *checkpoint)
{
    const GPtrArray *disks = checkpoint->disks;

    return disks->len ? halite_disk_top(disks->pdata[0])->path : NULL;
}

/* A file does not say where it came from, but its first disk lies on that checkpoint's. */
static char *find_parent(const struct halite_catalogue *catalogue, const char *top)
{
    g_autoptr(GPtrArray) chain = halite_chain_probe(top);

    for (guint at = 1; at < chain->len; at++) {
        FOR_EACH (const struct halite_checkpoint, other, catalogue->checkpoints) {
            if (!other->is_deleted &&
                halite_layer_is_same(first_disk_of(other), halite_chain_path(chain, at))) {
                return g_strdup(other->id);
            }
        }
    }
    return NULL;
}

static void find_parents(const struct history *h)
{
    struct halite_catalogue *catalogue = h->catalogue;
    g_autofree char *target =
        history_machine(h) ? xml_text(history_machine(h), WRITABLE_DISKS "/target/@dev") : NULL;
    g_autofree char *top = target ? history_top(h, history_machine(h), target) : NULL;

    FOR_EACH (struct halite_checkpoint, checkpoint, catalogue->checkpoints) {
        checkpoint->parent =
            checkpoint->parent ?: find_parent(catalogue, first_disk_of(checkpoint));
    }
    catalogue->current = catalogue->current ?: find_parent(catalogue, top);
}

/*
 * The file shows that its frozen layer was the domain's own, and so is the overlay on it that the
 * domain is on. The name only tells the first disk, which is never deleted, from later overlays.
 */
static void claim_layers(struct history *h, const struct save_file *file,
                         const struct halite_disk *disk)
{
    struct halite_catalogue *catalogue = h->catalogue;
    const char *frozen = halite_disk_top(disk)->path;
    g_autofree char *top = history_top(h, history_machine(h), disk->target);
    g_autofree char *overlay = history_top(h, file->doc, disk->target);

    if (!halite_catalogue_claim_of(catalogue, frozen)) {
        halite_catalogue_claim(catalogue, frozen)->is_original =
            !disk_has_overlay_name(frozen) || !halite_layer_has_backing(frozen, NULL);
    }
    if (halite_layer_has_backing(top, frozen) && disk_has_overlay_name(top) &&
        !halite_catalogue_claim_of(catalogue, top)) {
        halite_catalogue_claim(catalogue, top)->target = g_strdup(disk->target);
    }
    /* Once virsh restore has used the file's overlay, it holds a guest's data and is not ours. */
    if (halite_layer_has_backing(overlay, frozen) && !halite_layer_has_data(overlay)) {
        halite_catalogue_claim(catalogue, overlay);
    }
    /* For as long as the file is there, should we be killed before it is removed. */
    halite_catalogue_hold(catalogue, file->path, overlay && *overlay == '/' ? overlay : frozen);
}

/* What is verified is the copy, for the file may be about to go. */
static bool copy_memory(const struct history *h, const struct save_file *file,
                        struct halite_checkpoint *checkpoint, struct halite_error *err)
{
    g_autofree char *path = halite_memory_path(h->catalogue, checkpoint->id);
    struct halite_verify_observer observer = { 0 };
    AUTO(image_file) *image = save_file_copy(file, path, err) ? image_file_open(path, err) : NULL;

    return (image && halite_verify(image->reader, &observer, err) &&
            memory_enter(h->catalogue, checkpoint, path, err)) ||
           halite_fail_prefix(err, "cannot adopt %s", file->path);
}

static bool add_to_catalogue(struct history *h, const struct adopt_request *request,
                             const struct save_file *file, struct halite_error *err)
{
    struct stat status;

    if (stat(file->path, &status) < 0) {
        return halite_fail_errno(err, errno, "cannot read %s", file->path);
    }
    uint64_t created_us =
        MIN((uint64_t)g_get_real_time(), (uint64_t)status.st_mtim.tv_sec * G_USEC_PER_SEC +
                                             (uint64_t)status.st_mtim.tv_nsec / 1000);
    AUTO(halite_checkpoint) *checkpoint =
        history_new_checkpoint(h, request->name, request->description, created_us, err);

    if (!checkpoint || !cookie_import(file, request->trust_disks, checkpoint, err) ||
        !copy_memory(h, file, checkpoint, err) || !history_store_definition(h, checkpoint, err)) {
        return false;
    }
    FOR_EACH (struct halite_disk, disk, checkpoint->disks) {
        if (request->move) {
            claim_layers(h, file, disk);
        }
        g_ptr_array_set_size(disk->layers, 0);
        history_read_chain(h, xml_find(disk_element(file->doc, disk->target), "backingStore"),
                           disk);
    }
    history_stamp_layers(checkpoint);
    checkpoint->created_us = created_us;
    h->checkpoint = checkpoint;
    halite_catalogue_add(h->catalogue, TAKE(checkpoint));
    find_parents(h);
    return halite_catalogue_commit(h->catalogue, err);
}

static bool check_is_adoptable(const struct save_file *file, virConnect *connection,
                               struct halite_error *err)
{
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));
    AUTO_FREE char *real = realpath(root, NULL);

    if (real && g_str_has_prefix(file->path, real) && file->path[strlen(real)] == '/' &&
        strstr(file->path + strlen(real), "/memory/")) {
        return halite_fail(err, HALITE_INVALID, "%s is in the catalogue already; see 'halite list'",
                           file->path);
    }
    return cookie_is_checkpoint(file->cookie) ||
           halite_fail(err, HALITE_INVALID,
                       "%s is a save, not a checkpoint, and has no snapshot of the disks; restore "
                       "it, and then use 'halite checkpoint'",
                       file->path);
}

json_object *checkpoint_adopt(const struct adopt_request *request, struct halite_error *err)
{
    AUTO(save_file) *file = save_file_open(request->file, err);
    g_autoptr(virConnect) connection = file ? virt_connect_local(request->uri, err) : NULL;
    AUTO(history) *h =
        connection && check_is_adoptable(file, connection, err)
            ? history_open_uuid(connection, file->uuid, file->name, HALITE_CHANGE, err)
            : NULL;

    if (!h || !add_to_catalogue(h, request, file, err)) {
        return NULL;
    }
    if (request->move && unlink(file->path) < 0) {
        progress_note("cannot remove %s: %s; its disks are kept until you do", file->path,
                      g_strerror(errno));
    }
    cleanup_after_job(h, NULL);
    json_object *report = report_start(h);

    report_checkpoint(report, h->catalogue, h->checkpoint);
    return report;
}
