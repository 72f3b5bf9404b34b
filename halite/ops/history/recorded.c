/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/recorded.h"

#include "halite/ops/history/cookie.h"

static bool is_under_root(const struct halite_catalogue *catalogue, bool is_session)
{
    g_autofree char *root = halite_catalogue_root(is_session);
    g_autofree char *directory = g_build_filename(root, catalogue->uuid, NULL);

    return halite_layer_is_same(directory, catalogue->directory);
}

char *recorded_resolve(const char *operand)
{
    AUTO(halite_catalogue) *catalogue = halite_catalogue_around(operand);
    const struct halite_checkpoint *owner =
        catalogue ? halite_catalogue_owner(catalogue, operand) : NULL;

    return owner && (is_under_root(catalogue, false) || is_under_root(catalogue, true))
               ? g_strconcat(catalogue->uuid, "@", owner->name, NULL)
               : g_strdup(operand);
}

/* The overlay that it names does not exist, so nothing that is handed the file writes to a layer.
 */
static void update_disk(xmlNode *element, const struct halite_disk *recorded)
{
    g_autofree char *overlay = xml_text(element, "source/@file");

    disk_element_set_chain(element, recorded->layers);
    disk_element_cover(element, recorded, overlay ?: "");
}

bool recorded_update_header(const char *path, struct halite_libvirt_header *header,
                            struct halite_error *err)
{
    AUTO(halite_catalogue) *catalogue = halite_catalogue_around(path);
    const struct halite_checkpoint *owner =
        catalogue ? halite_catalogue_owner(catalogue, path) : NULL;

    if (!owner || !header || !header->cookie) {
        return true;
    }
    g_autoptr(xmlDoc) doc = xml_parse(header->xml, err), cookie = xml_parse(header->cookie, err);

    if (!doc || !cookie) {
        return false;
    }

    XML_FOR_EACH (entry, cookie, "/cookie/halite:checkpoint/halite:disk") {
        g_autofree char *target = xml_text(entry, "@target");
        xmlNode *element = target ? disk_element(doc, target) : NULL;
        const struct halite_disk *recorded = disks_find(owner->disks, target);

        if (element && recorded) {
            cookie_set_disk(entry, recorded);
            update_disk(element, recorded);
        }
    }
    /* GLib allocates with malloc(). */
    free(header->xml);
    free(header->cookie);
    header->xml = xml_format(doc);
    header->cookie = xml_format(cookie);
    return true;
}
