/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/clone-metadata.h"

void mark_set(xmlDoc *doc, const char *label, const char *domain, const char *checkpoint)
{
    g_autofree char *text = g_utf8_make_valid(label, -1);

    xml_remove(doc, CLONE_MARK);
    xmlNode *metadata =
        xml_find(doc, "/domain/metadata") ?: xml_add(xmlDocGetRootElement(doc), "metadata", NULL);

    /* XML has no way to write these. */
    for (char *at = text; *at; at++) {
        *at = g_ascii_iscntrl(*at) ? '?' : *at;
    }
    xmlNode *mark = xml_add(metadata, "clone", "template", text, NULL);

    xml_set_namespace(mark, "clone", XML_NS_CLONE);
    if (domain) {
        xml_set(mark, "domain", domain);
        xml_set(mark, "checkpoint", checkpoint);
    }
}

void mark_add_link(xmlDoc *doc, const char *mac)
{
    xml_add(xml_find(doc, CLONE_MARK), "link", "mac", mac, NULL);
}

GPtrArray *mark_find_links(xmlDoc *doc)
{
    return xml_find_all(doc, "/domain/devices/interface[link/@state = 'down']"
                             "[mac/@address = " CLONE_MARK "/clone:link/@mac]");
}
