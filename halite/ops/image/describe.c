/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/image/describe.h"

#include "halite/ops/history/report.h"
#include "halite/ops/transfer/inventory.h"

static void add_disk(json_object *object, const struct halite_disk *disk)
{
    json_add_text(object, "target", disk->target);
    json_add_number(object, "capacity_bytes", disk->capacity_bytes);
    json_add_text(object, "digest", disk->digest);
    json_object *layers = json_add_array(object, "layers");

    for (guint i = 0; i < disk->layers->len; i++) {
        const struct halite_layer *layer = disk->layers->pdata[i];
        json_object *entry = json_append_object(layers);

        json_add_text(entry, "path", layer->path);
        json_add_text(entry, "format", layer->format);
    }
}

json_object *operand_describe(const struct operand *operand)
{
    const struct halite_checkpoint *checkpoint = operand->checkpoint;
    json_object *about = json_object_new_object();

    json_add_text(about, "domain", operand->domain);
    json_add_text(about, "uuid", operand->uuid);
    if (!checkpoint) {
        json_add_null(about, "checkpoint");
        return about;
    }
    json_object *object = json_add_object(about, "checkpoint");
    /* A file is in no catalogue, and has no parent to find there. */
    g_autoptr(GPtrArray) none = g_ptr_array_new();
    struct halite_catalogue empty = { .checkpoints = none };

    report_checkpoint(object, operand->history ? operand->history->catalogue : &empty, checkpoint);
    if (operand->location) {
        g_autofree char *parent = inventory_find_parent(operand->location, operand->manifest);

        json_add_text(object, "parent", parent);
    }
    if (!checkpoint->created_us) {
        json_add_null(object, "created");
    }
    json_object *disks = json_add_array(object, "disks");

    for (guint i = 0; i < checkpoint->disks->len; i++) {
        add_disk(json_append_object(disks), checkpoint->disks->pdata[i]);
    }
    json_add_texts(object, "left_out", checkpoint->left_out);
    return about;
}
