/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/chain.h"

#include <errno.h>

#include "halite/disk/qemu-img.h"

enum {
    MAX_LAYERS = 200,
    /*
     * QEMU describes a backing image inside the description of its overlay, and libvirt 10.8 to
     * 11.10 parses only 32 levels of JSON. It lets a chain grow past that, and then cannot start,
     * restore or reconnect to the domain. Bitmaps, key slots and extents take levels too.
     */
    MAX_LAYERS_IN_SHALLOW_JSON = 25,
    LEVELS_OF_DETAILS = 3
};

/* What qemu-img says of this image alone, or NULL. */
static json_object *read_header(struct halite_layer *layer)
{
    if (!layer->path || layer->path[0] != '/' || g_str_equal(layer->format ?: "raw", "raw")) {
        return NULL;
    }
    layer->is_unread = access(layer->path, R_OK) < 0 && errno == EACCES;
    return qemu_img_info(layer, IGNORE_ERROR);
}

static json_object *details_of(json_object *header)
{
    return json_object_object_get(json_object_object_get(header, "format-specific"), "data");
}

static bool check_extents(struct halite_layer *layer, struct halite_error *err)
{
    g_autoptr(json_object) header = read_header(layer);

    JSON_FOR_EACH (extent, details_of(header), "extents") {
        const char *name = json_text(extent, "filename");

        if (!halite_layer_is_same(name, layer->path)) {
            return halite_fail(err, HALITE_UNSUPPORTED,
                               "%s keeps its data in other files, such as %s; make it one file "
                               "with 'qemu-img convert -O qcow2'",
                               layer->path, name);
        }
    }
    return true;
}

/* QEMU takes a relative name from its working directory, and newer libvirts from the image's. */
static bool check_data_file(const struct halite_layer *layer, struct halite_error *err)
{
    AUTO(halite_layer_file) *file = halite_layer_file_read(layer->path, IGNORE_ERROR);

    return !file || !file->data_file || *file->data_file == '/' ||
           halite_fail(err, HALITE_UNSUPPORTED,
                       "%s does not name its data file '%s' by an absolute path; give it one with "
                       "'qemu-img amend -o data_file=PATH'",
                       layer->path, file->data_file);
}

/* A <dataStore> overrides the header, which is all that QEMU's tools go by. */
static bool check_data_store(virConnect *connection, xmlNode *element, struct halite_error *err)
{
    xmlNode *store = xml_find(element, "source/dataStore");
    g_autofree char *path = disk_element_path(connection, element);
    g_autofree char *listed = disk_element_path(connection, store);
    g_autofree char *named = halite_layer_data_file(path, "qcow2");

    return halite_layer_is_same(listed, named) ||
           halite_fail(err, HALITE_UNSUPPORTED,
                       "the <dataStore> of %s is not the local file that its header names; "
                       "correct that with 'qemu-img amend -o data_file=PATH'",
                       path ?: "an image");
}

bool chain_check_parts(virConnect *connection, xmlNode *disk, struct halite_error *err)
{
    g_autoptr(GPtrArray) chain = disk_element_chain(connection, disk);

    XML_FOR_EACH (store_owner, disk, "descendant-or-self::*[source/dataStore]") {
        if (!check_data_store(connection, store_owner, err)) {
            return false;
        }
    }
    FOR_EACH (struct halite_layer, layer, chain) {
        if (layer->path && (g_strcmp0(layer->format, "qcow2") == 0 ? !check_data_file(layer, err)
                                                                   : !check_extents(layer, err))) {
            return false;
        }
    }
    return true;
}

static bool has_details(struct halite_layer *layer)
{
    g_autoptr(json_object) header = read_header(layer);
    json_object *data = details_of(header);

    return layer->is_unread || json_object_object_get(data, "bitmaps") ||
           json_object_object_get(data, "slots") || json_object_object_get(data, "encrypt") ||
           json_object_object_get(data, "extents");
}

static unsigned max_layers(virConnect *connection, GPtrArray *chain, unsigned added)
{
    unsigned long version = virt_version(connection);

    if (version < VERSION(10, 8) || version >= VERSION(12, 0)) {
        return MAX_LAYERS;
    }
    for (unsigned below = 0; below < MIN(LEVELS_OF_DETAILS, chain->len); below++) {
        unsigned limit = MAX_LAYERS_IN_SHALLOW_JSON - LEVELS_OF_DETAILS + below;

        if (chain->len + added > limit && has_details(chain->pdata[chain->len - 1 - below])) {
            return limit;
        }
    }
    return MAX_LAYERS_IN_SHALLOW_JSON;
}

bool chain_check_depth(virConnect *connection, xmlNode *disk, unsigned added,
                       struct halite_error *err)
{
    g_autoptr(GPtrArray) chain = disk_element_chain(connection, disk);
    g_autofree char *target = xml_text(disk, "target/@dev");
    unsigned limit = max_layers(connection, chain, added);

    if (chain->len > limit) {
        return halite_fail(
            err, HALITE_UNSUPPORTED,
            "disk %s is a chain of %u images, and this libvirt cannot start, restore "
            "or reconnect to a domain with more than %u; see LONG CHAINS in "
            "'man halite-checkpoint'",
            target, chain->len, limit);
    }
    return chain->len + added <= limit ||
           halite_fail(err, HALITE_UNSUPPORTED,
                       "disk %s is a chain of %u images, the most that this libvirt can handle; "
                       "shorten it with 'virsh blockpull DOMAIN %s --wait', which keeps every "
                       "checkpoint",
                       target, chain->len, target);
}

bool chain_check_all_depths(virConnect *connection, xmlDoc *doc, struct halite_error *err)
{
    XML_FOR_EACH (element, doc, DISKS_WITH_SOURCE) {
        if (!chain_check_depth(connection, element, 0, err)) {
            return false;
        }
    }
    return true;
}
