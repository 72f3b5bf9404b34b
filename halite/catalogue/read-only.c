/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/catalogue/read-only.h"

#include "halite/disk/stamp.h"
#include "halite/text/json.h"

#define FILE_NAME "read-only.json"

static json_object *load(const struct halite_catalogue *catalogue,
                         const struct halite_checkpoint *checkpoint)
{
    g_autofree char *text =
        checkpoint ? halite_checkpoint_read(catalogue, checkpoint, FILE_NAME, IGNORE_ERROR) : NULL;
    g_autoptr(json_object) record = text ? json_tokener_parse(text) : NULL;

    return json_object_is_type(record, json_type_object) ? g_steal_pointer(&record)
                                                         : json_object_new_object();
}

/* A drive of the host is not worth reading. */
static bool is_in_files(const struct halite_disk *disk)
{
    bool is_so = disk->layers->len;

    FOR_EACH (const struct halite_layer, layer, disk->layers) {
        is_so &= g_file_test(layer->path, G_FILE_TEST_IS_REGULAR);
    }
    return is_so;
}

static json_object *describe_layers(const struct halite_disk *disk)
{
    json_object *layers = json_object_new_array();

    FOR_EACH (const struct halite_layer, layer, disk->layers) {
        json_object *entry = json_append_object(layers);
        g_autofree char *stamp = stamp_of(layer->path);

        json_add_text(entry, "path", layer->path);
        json_add_text(entry, "format", layer->format);
        json_add_text(entry, "stamp", stamp);
    }
    return layers;
}

static bool add_entry(struct halite_disk *disk, json_object *earlier, json_object *record,
                      struct halite_error *err)
{
    const char *target = disk->target;

    if (!target || !is_in_files(disk)) {
        return true;
    }
    json_object *old = json_object_object_get(earlier, target);
    g_autoptr(json_object) entry = json_pair("layers", describe_layers(disk));

    disk->digest = json_object_equal(json_object_object_get(old, "layers"),
                                     json_object_object_get(entry, "layers"))
                       ? g_strdup(json_text(old, "digest"))
                       : disk_data_cached_digest(disk->layers, 0);
    if (!disk->digest && !disk_data_digest(disk, err)) {
        return false;
    }
    json_add_text(entry, "digest", disk->digest ?: "");
    json_object_object_add(record, target, g_steal_pointer(&entry));
    return true;
}

bool read_only_record(const struct halite_catalogue *catalogue,
                      const struct halite_checkpoint *checkpoint, GPtrArray *disks,
                      struct halite_error *err)
{
    g_autoptr(json_object) record = json_object_new_object();
    g_autoptr(json_object) earlier =
        load(catalogue, halite_catalogue_find(catalogue, checkpoint->parent));

    FOR_EACH (struct halite_disk, disk, disks) {
        if (!add_entry(disk, earlier, record, err)) {
            return false;
        }
    }
    return !json_object_object_length(record) ||
           halite_checkpoint_write(catalogue, checkpoint, FILE_NAME, json_format(record, true),
                                   err);
}

static bool check_entry(const char *target, json_object *entry, enum disk_check how,
                        struct halite_error *err)
{
    AUTO(halite_disk) *disk = halite_disk_new(target, 0);

    JSON_FOR_EACH (layer, entry, "layers") {
        halite_disk_add_layer(disk, json_text(layer, "path"), json_text(layer, "format"),
                              json_text(layer, "stamp"));
    }
    disk->digest = g_strdup(json_text(entry, "digest"));
    if (!is_in_files(disk) ||
        disk_data_check_with(disk, how, &(struct disk_check_state){ 0 }, err)) {
        return true;
    }
    halite_error_prefix(err, "the read-only disk %s", target);
    return halite_fail_advise(err, "if the guest no longer uses it, restore with --trust-disks");
}

bool read_only_check(const struct halite_catalogue *catalogue,
                     const struct halite_checkpoint *checkpoint, enum disk_check how,
                     struct halite_error *err)
{
    g_autoptr(json_object) record = load(catalogue, checkpoint);
    json_object_iter member;

    json_object_object_foreachC(record, member)
    {
        if (!check_entry(member.key, member.val, how, err)) {
            return false;
        }
    }
    return true;
}
