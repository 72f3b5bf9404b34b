/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/merge/disk-source.h"

#define MORE_THAN_A_PATH "[source/@*[name() != 'file' and name() != 'dev' and name() != 'index']]"
#define ATTRIBUTES "@type | source/@*"

void disk_source_remember(struct history *h, const struct halite_checkpoint *checkpoint)
{
    struct halite_error ignored; /* A transient domain had no definition. */
    g_autofree char *text =
        halite_checkpoint_read(h->catalogue, checkpoint, HALITE_DEFINITION_FILE, &ignored);
    g_autoptr(xmlDoc) doc = text ? xml_parse(text, &ignored) : NULL;

    XML_FOR_EACH (element, doc, WRITABLE_DISKS MORE_THAN_A_PATH) {
        g_autofree char *path = disk_element_path(h->connection, element);
        struct halite_claim *claim = halite_catalogue_claim_of(h->catalogue, path);

        if (claim && claim->is_original && !claim->source) {
            g_autoptr(xmlDoc) own = xml_copy_element(element);

            xml_remove(own, "/disk/node()[not(self::source)] | /disk/source/node()");
            claim->source = xml_format(own);
        }
    }
}

/* Returns whether it has changed the element. The volume must still be the same file. */
static bool restore_source(const struct history *h, xmlNode *element)
{
    g_autofree char *path = disk_element_path(h->connection, element);
    const struct halite_claim *claim = halite_catalogue_claim_of(h->catalogue, path);
    g_autoptr(xmlDoc) doc = claim && claim->source ? xml_parse(claim->source, IGNORE_ERROR) : NULL;
    xmlNode *old = doc ? xmlDocGetRootElement(doc) : NULL;
    g_autofree char *named = old ? disk_element_path(h->connection, old) : NULL;

    if (!halite_layer_is_same(named, path) || xml_find(element, "self::*" MORE_THAN_A_PATH)) {
        return false;
    }
    xml_remove(element, ATTRIBUTES);
    XML_FOR_EACH (attribute, old, ATTRIBUTES) {
        g_autofree char *value = xml_text(attribute, ".");

        xml_set(attribute->parent == old ? element : xml_find(element, "source"),
                (const char *)attribute->name, value);
    }
    return true;
}

bool disk_source_put_back(struct history *h, struct halite_error *err)
{
    g_autoptr(xmlDoc) doc = xmlCopyDoc(h->defined, 1);
    bool has_changed = false;

    XML_FOR_EACH (element, doc, WRITABLE_DISKS) {
        has_changed |= restore_source(h, element);
        /* After a commit, libvirt takes a data file to be read-only until it is defined anew. */
        has_changed |= xml_find(element, "source/dataStore") != NULL;
    }
    return !has_changed || (xml_define(h->connection, doc, err) && history_refresh(h, err));
}
