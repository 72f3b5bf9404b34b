/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/about.h"

#include "halite/cli/print.h"
#include "halite/ops/history/report.h"
#include "halite/ops/transfer/inventory.h"
#include "halite/text/sizes.h"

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

json_object *about_operand(const struct operand *operand)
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

static void print_member(const char *title, json_object *object, const char *key)
{
    if (*json_text(object, key)) {
        say("%-12s %s", title, json_text(object, key));
    }
}

static void print_disk(json_object *disk)
{
    json_object *layers = json_object_object_get(disk, "layers");

    say("Disk         %s, %s%s", json_text(disk, "target"),
        format_size(json_count(disk, "capacity_bytes")).text,
        *json_text(disk, "digest") ? "" : ", without a digest");
    for (size_t i = 0; i < json_object_array_length(layers); i++) {
        const char *path = json_text(json_object_array_get_idx(layers, i), "path");

        say("               %s%s", i ? "on " : "", *path ? path : "an image on the network");
    }
}

void about_print_text(json_object *about)
{
    json_object *checkpoint = json_object_object_get(about, "checkpoint");
    json_object *disks = json_object_object_get(checkpoint, "disks");
    json_object *left_out = json_object_object_get(checkpoint, "left_out");

    print_member("Domain", about, "domain");
    print_member("UUID", about, "uuid");
    if (!checkpoint) {
        return;
    }
    print_member("Checkpoint", checkpoint, "name");
    print_member("Description", checkpoint, "description");
    print_member("Date", checkpoint, "created");
    print_member("Parent", checkpoint, "parent");
    print_member("State", checkpoint, "state");
    for (size_t i = 0; i < json_object_array_length(disks); i++) {
        print_disk(json_object_array_get_idx(disks, i));
    }
    for (size_t i = 0; i < json_object_array_length(left_out); i++) {
        say("Disk         %s, left out",
            json_object_get_string(json_object_array_get_idx(left_out, i)));
    }
}
