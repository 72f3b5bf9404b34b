/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The catalogue says where its disks are. What a memory file's XML says of them is out of date. */
#include "halite/ops/restore/source.h"

#include <errno.h>

#include "halite/catalogue/integrity.h"

/* Leaves *doc NULL if the domain was transient. */
static bool read_definition(const struct history *h, xmlDoc **doc, struct halite_error *err)
{
    g_autofree char *text =
        halite_checkpoint_read(h->catalogue, h->checkpoint, HALITE_DEFINITION_FILE, err);

    if (!text) {
        return err->os_errno == ENOENT && h->checkpoint->memory;
    }
    if (!(*doc = xml_parse(text, err))) {
        return halite_fail_prefix(err, "the checkpoint's definition is damaged");
    }
    history_give_name(h, *doc);
    return true;
}

/* libvirt restores a file only under the name that is in it. */
static struct save_file *open_memory(const struct history *h, struct halite_error *err)
{
    g_autofree char *path = halite_memory_path(h->catalogue, h->checkpoint->memory);
    AUTO(save_file) *file = save_file_open(path, err);

    if (!file || g_str_equal(file->name, h->catalogue->domain)) {
        return TAKE(file);
    }
    history_give_name(h, file->doc);
    if (!save_file_copy(file, path, err)) {
        return halite_fail_prefix_null(err, "cannot give the checkpoint the domain's new name");
    }
    return save_file_open(path, err);
}

/* Trusting the disks does not make up for a layer that is missing. */
static bool check_data(const struct history *h, enum disk_check how, struct halite_error *err)
{
    const struct halite_checkpoint *checkpoint = h->checkpoint;

    FOR_EACH (const struct halite_disk, disk, checkpoint->disks) {
        FOR_EACH (const struct halite_layer, layer, disk->layers) {
            if (access(layer->path, F_OK) < 0) {
                halite_error_set_errno(err, errno, "cannot reach the checkpoint's disk %s",
                                       layer->path);
                return halite_fail_advise(err, "put it back");
            }
        }
    }
    return integrity_check(h->catalogue, checkpoint, how, err);
}

/* Beside the guest's present overlay, which is where it was asked to be. */
static char *name_overlay(const struct history *h, const struct halite_disk *disk)
{
    const char *frozen = halite_disk_top(disk)->path;
    g_autofree char *top = history_top(h, history_machine(h), disk->target);
    const struct halite_claim *claim = halite_catalogue_claim_of(h->catalogue, top);
    bool has_overlay = claim && !claim->is_original && access(top, F_OK) == 0;
    g_autofree char *directory = has_overlay ? g_path_get_dirname(top)
                                 : halite_layer_is_device(frozen)
                                     ? halite_disk_path(h->catalogue, NULL)
                                     : g_path_get_dirname(frozen);

    return disk_overlay_name(frozen, directory);
}

bool restore_source_add_disks(const struct history *h, struct save_file *file, GPtrArray *disks,
                              enum disk_check how, struct halite_error *err)
{
    if (!check_data(h, how, err)) {
        return false;
    }
    FOR_EACH (const struct halite_disk, frozen, h->checkpoint->disks) {
        const struct halite_disk *disk = halite_disks_add_copy(disks, frozen);
        xmlNode *element = disk_element(file->doc, disk->target);
        g_autofree char *overlay = name_overlay(h, disk);

        if (!element) {
            return halite_fail(err, HALITE_CORRUPT,
                               "the checkpoint is damaged: its XML has no disk %s", disk->target);
        }
        disk_element_set_chain(element, disk->layers);
        disk_element_cover(element, disk, overlay);
    }
    return true;
}

/* Later checkpoints may have frozen the layer that a disk was on when it was skipped. */
static bool update_skipped_disk(const struct history *h, const char *target, xmlDoc *doc,
                                struct halite_error *err)
{
    g_autofree char *then = history_top(h, doc, target);
    g_autofree char *now = history_top(h, history_machine(h), target);
    AUTO(halite_disk) *disk = halite_disk_new(target, 0);

    if (then && now) {
        history_read_chain(h, disk_element(history_machine(h), target), disk);
    }
    if (disk->layers->len) {
        disk_element_set_chain(disk_element(doc, target), disk->layers);
        return true;
    }
    const struct halite_claim *claim = halite_catalogue_claim_of(h->catalogue, then);

    return !claim || claim->target ||
           halite_fail(err, HALITE_INVALID,
                       "disk %s was left out of the checkpoint, and %s has been frozen since; "
                       "attach a disk %s to the domain, or restore a later checkpoint first",
                       target, then, target);
}

bool restore_source_from_catalogue(struct restore_source *source, const struct history *h,
                                   enum disk_check how, struct halite_error *err)
{
    const struct halite_checkpoint *checkpoint = h->checkpoint;

    if (!read_definition(h, &source->definition, err)) {
        return false;
    }
    if (checkpoint->memory) {
        source->file = open_memory(h, err);
    } else if ((source->firmware =
                    halite_checkpoint_read(h->catalogue, checkpoint, HALITE_FIRMWARE_FILE, err))) {
        source->file = g_new(struct save_file, 1);
        *source->file = (struct save_file){ .doc = xmlCopyDoc(source->definition, 1),
                                            .name = g_strdup(h->catalogue->domain),
                                            .uuid = g_strdup(h->catalogue->uuid) };
    }
    source->disks = halite_disks_new();
    bool is_open =
        source->file && restore_source_add_disks(h, source->file, source->disks, how, err);

    for (guint i = 0; is_open && i < checkpoint->left_out->len; i++) {
        is_open = update_skipped_disk(h, checkpoint->left_out->pdata[i], source->file->doc, err);
    }
    return is_open;
}

void restore_source_clear(struct restore_source *source)
{
    save_file_free(source->file);
    g_clear_pointer(&source->disks, g_ptr_array_unref);
    xmlFreeDoc(source->definition);
    g_free(source->firmware);
}
