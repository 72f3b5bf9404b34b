/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/disk-element.h"

G_DEFINE_AUTOPTR_CLEANUP_FUNC(virStoragePool, virStoragePoolFree)
G_DEFINE_AUTOPTR_CLEANUP_FUNC(virStorageVol, virStorageVolFree)

char *disk_element_path(virConnect *connection, xmlNode *element)
{
    g_autofree char *pool_name = xml_text(element, "source/@pool");
    g_autofree char *volume_name = xml_text(element, "source/@volume");

    if (!pool_name || !volume_name) {
        return xml_text(element, "source/@file | source/@dev");
    }
    g_autoptr(virStoragePool) pool =
        connection ? virStoragePoolLookupByName(connection, pool_name) : NULL;
    g_autoptr(virStorageVol) volume = pool ? virStorageVolLookupByName(pool, volume_name) : NULL;

    return volume ? virStorageVolGetPath(volume) : NULL;
}

/* Returns whether the XML says that the chain ends there. */
static bool add_listed(GPtrArray *chain, virConnect *connection, xmlNode *element,
                       const char *format_xpath)
{
    for (; element && xml_find(element, "source"); element = xml_find(element, "backingStore")) {
        struct halite_layer *layer = halite_chain_add(chain, NULL, NULL);

        layer->path = disk_element_path(connection, element);
        layer->protocol = xml_text(element, "source/@protocol");
        layer->format = xml_text(element, format_xpath);
    }
    return element;
}

GPtrArray *disk_element_chain(virConnect *connection, xmlNode *element)
{
    GPtrArray *chain = halite_chain_new();

    if (!add_listed(chain, connection, element, "driver/@type | format/@type") &&
        (!connection || virt_is_local(connection))) {
        halite_chain_complete(chain);
    }
    return chain;
}

void disk_element_add_backing(xmlNode *element, struct halite_disk *disk)
{
    add_listed(disk->layers, NULL, xml_find(element, "backingStore"),
               "self::*[not(source/slices)]/format/@type");
}

xmlNode *disk_element(xmlDoc *doc, const char *target)
{
    XML_FOR_EACH (element, doc, "/domain/devices/disk") {
        g_autofree char *name = xml_text(element, "target/@dev");

        if (g_strcmp0(name, target) == 0) {
            return element;
        }
    }
    return NULL;
}

bool disk_element_list_chain(xmlNode *element, xmlNode *live)
{
    xmlNode *chain = xml_find(live, "backingStore");

    if (!element || !chain) {
        return false;
    }
    xml_remove(element, "backingStore");
    chain = xmlAddChild(element, xmlDocCopyNode(chain, element->doc, 1));
    xml_remove(chain, "descendant-or-self::*/@index");
    return true;
}

guint disk_element_listed_depth(xmlNode *element)
{
    g_autoptr(GPtrArray) layers = xml_find_all(element, ".//backingStore[source]");

    return layers->len;
}

void disk_element_forget_partial_chain(virConnect *connection, xmlNode *element)
{
    g_autoptr(GPtrArray) chain = disk_element_chain(connection, element);
    const struct halite_layer *last = chain->pdata[chain->len - 1];

    if (chain->len > 1 + disk_element_listed_depth(element) || last->is_unread) {
        xml_remove(element, "backingStore");
    }
}

static xmlNode *add_plain_source(xmlNode *parent, const char *path)
{
    bool is_block = halite_layer_is_device(path);

    xml_set(parent, "type", is_block ? "block" : "file");
    return xml_add(parent, "source", is_block ? "dev" : "file", path, NULL);
}

/* A layer that was listed keeps what its <source> had in it, such as a security label. */
static void add_source(xmlNode *parent, const struct halite_layer *layer,
                       const GPtrArray *old_sources)
{
    xmlNode *source = add_plain_source(parent, layer->path);
    g_autofree char *data_file = halite_layer_data_file(layer->path, layer->format);

    for (guint i = 0; i < old_sources->len; i++) {
        xmlNode *old = old_sources->pdata[i];
        g_autofree char *named = xml_text(old, "@file | @dev");

        if (xml_find(parent, "self::disk") ? i == 0 : g_strcmp0(named, layer->path) == 0) {
            xmlAddChildList(source, xmlDocCopyNodeList(parent->doc, old->children));
            break;
        }
    }
    /* libvirt gives QEMU only the data files that are listed. Before 10.10 it ignores them. */
    xml_remove(source, "dataStore");
    if (data_file) {
        xmlNode *store = xml_add(source, "dataStore", NULL);

        xml_add(store, "format", "type", "raw", NULL);
        add_plain_source(store, data_file);
    }
}

void disk_element_set_chain(xmlNode *element, const GPtrArray *layers)
{
    g_autoptr(xmlDoc) old = xml_copy_element(element);
    const struct halite_layer *layer = layers->pdata[0];
    xmlNode *parent = element;
    g_autoptr(GPtrArray) sources = xml_find_all(old, "/disk/source | //backingStore/source");
    xmlNode *remote = xml_find(old, "//backingStore[source/@protocol]");

    xml_remove(element, "source | backingStore");
    xml_set(xml_find(element, "driver") ?: xml_add(element, "driver", "name", "qemu", NULL), "type",
            layer->format);
    add_source(element, layer, sources);
    for (guint i = 1; i < layers->len; i++) {
        layer = layers->pdata[i];
        parent = xml_add(parent, "backingStore", NULL);
        xml_add(parent, "format", "type", layer->format, NULL);
        add_source(parent, layer, sources);
    }
    AUTO(halite_layer_file) *bottom = g_str_equal(layer->format, "raw")
                                          ? NULL
                                          : halite_layer_file_read(layer->path, IGNORE_ERROR);

    if (remote) {
        xml_remove(xmlAddChild(parent, xmlDocCopyNode(remote, element->doc, 1)), ".//@index");
    } else if (bottom && bottom->backing && *bottom->backing != '/') {
        xml_remove(element, "backingStore");
    } else if (parent != element) {
        xml_add(parent, "backingStore", NULL);
    }
}

void disk_element_cover(xmlNode *element, const struct halite_disk *disk, const char *overlay)
{
    const struct halite_layer *top = halite_disk_top(disk);
    bool is_block = halite_layer_is_device(top->path);
    xmlNode *source = xml_find(element, "source"), *chain = xml_find(element, "backingStore");
    xmlNode *backing = xml_add(element, "backingStore", "type", is_block ? "block" : "file", NULL);

    xml_add(backing, "format", "type", top->format, NULL);
    xmlUnlinkNode(source);
    xmlAddChild(backing, source);
    /* A backing store cannot be a pool's volume, so it is always named by path. */
    xml_remove(source, "@*");
    xml_set(source, is_block ? "dev" : "file", top->path);
    if (chain) {
        xmlUnlinkNode(chain);
        xmlAddChild(backing, chain);
    }
    xml_set(element, "type", "file");
    xml_set(xml_find(element, "driver"), "type", "qcow2");
    xml_add(element, "source", "file", overlay, NULL);
}
