/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/history.h"

#include <libvirt/virterror.h>

bool history_refresh(struct history *h, struct halite_error *err)
{
    g_clear_pointer(&h->domain, virDomainFree);
    g_clear_pointer(&h->live, xmlFreeDoc);
    g_clear_pointer(&h->defined, xmlFreeDoc);
    if (!h->connection) {
        return true;
    }
    if (!(h->domain = virDomainLookupByUUIDString(h->connection, h->catalogue->uuid))) {
        return virGetLastErrorCode() == VIR_ERR_NO_DOMAIN ||
               virt_fail(err, "cannot look up the domain");
    }
    g_autoptr(xmlDoc) doc = xml_of_domain(h->domain, 0, err);
    int is_persistent = doc ? virDomainIsPersistent(h->domain) : 0;

    if (!doc || is_persistent < 0) {
        return doc && virt_fail(err, "cannot tell whether the domain is persistent");
    }
    g_free(h->catalogue->domain);
    h->catalogue->domain = g_strdup(virDomainGetName(h->domain));
    if (!xml_find(doc, "/domain/@id")) {
        h->defined = g_steal_pointer(&doc);
        return true;
    }
    h->live = g_steal_pointer(&doc);
    return !is_persistent || (h->defined = xml_of_domain(h->domain, VIR_DOMAIN_XML_INACTIVE, err));
}

xmlDoc *history_machine(const struct history *h)
{
    return h->live ?: h->defined;
}

void history_give_name(const struct history *h, xmlDoc *doc)
{
    xmlNode *node = xml_find(doc, "/domain/name");

    if (node) {
        xml_set_text(node, h->catalogue->domain);
    }
}

char *history_top(const struct history *h, xmlDoc *doc, const char *target)
{
    xmlNode *element = doc ? disk_element(doc, target) : NULL;

    return element ? disk_element_path(h->connection, element) : NULL;
}

/* Returns how many it left out. */
static guint read_chain(const struct history *h, xmlNode *element, struct halite_disk *disk)
{
    g_autoptr(GPtrArray) chain = disk_element_chain(h->connection, element);
    guint left_out = 0;

    for (guint i = 0, next; i < chain->len; i = next) {
        const struct halite_layer *layer = chain->pdata[i];

        if (!layer->path || layer->path[0] != '/') {
            break;
        }
        if (disk) {
            halite_disk_add_layer(disk, layer->path, layer->format ?: "raw", NULL);
        }
        next = halite_catalogue_claim_of(h->catalogue, layer->path)
                   ? halite_chain_find_backing(chain, i)
                   : i + 1;
        left_out += next - i - 1;
    }
    return left_out;
}

void history_read_chain(const struct history *h, xmlNode *element, struct halite_disk *disk)
{
    read_chain(h, element, disk);
}

GPtrArray *history_read_disks(const struct history *h, xmlDoc *doc, const char *xpath)
{
    g_autoptr(GPtrArray) elements = doc ? xml_find_all(doc, xpath) : NULL;
    GPtrArray *disks = halite_disks_new();

    for (guint i = 0; elements && i < elements->len; i++) {
        g_autofree char *target = xml_text(elements->pdata[i], "target/@dev");

        g_ptr_array_add(disks, halite_disk_new(target, 0));
        read_chain(h, elements->pdata[i], disks->pdata[i]);
    }
    return disks;
}

bool history_lists_merged_layers(const struct history *h, xmlNode *element)
{
    return read_chain(h, element, NULL) > 0;
}

static bool starts_with(const struct halite_disk *disk, guint at, const char *path)
{
    const struct halite_layer *layer = disk->layers->pdata[at];

    return halite_layer_is_same(layer->path, path);
}

bool history_define_disk(struct history *h, const char *target, xmlNode *model, const char *top,
                         struct halite_error *err)
{
    AUTO(halite_checkpoint) *scratch = halite_checkpoint_new(NULL);
    struct halite_disk *disk = halite_checkpoint_add_disk(scratch, target, 0);
    g_autoptr(xmlDoc) doc = xmlCopyDoc(h->defined, 1);
    guint at = 0;

    history_read_chain(h, model, disk);
    while (at < disk->layers->len && !starts_with(disk, at, top)) {
        at++;
    }
    if (at == disk->layers->len) {
        /* A new layer, which says itself what it lies on. */
        g_autoptr(GPtrArray) beneath = halite_chain_probe(top);

        for (at = 0; at < disk->layers->len && beneath->len > 1 &&
                     !starts_with(disk, at, halite_chain_path(beneath, 1));) {
            at++;
        }
        if (beneath->len < 2 || at == disk->layers->len) {
            return halite_fail(err, HALITE_IO, "%s has no place in disk %s", top, target);
        }
        halite_disk_add_layer(disk, top, "qcow2", NULL);
        g_ptr_array_insert(disk->layers, (gint)at,
                           g_ptr_array_steal_index(disk->layers, disk->layers->len - 1));
    }
    g_ptr_array_remove_range(disk->layers, 0, at);
    disk_element_set_chain(disk_element(doc, target), disk->layers);
    return xml_define(h->connection, doc, err) && history_refresh(h, err);
}
