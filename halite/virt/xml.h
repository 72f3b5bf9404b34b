/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* libvirt's XML documents, read by XPath and edited as trees, so that text stays text. */
#ifndef HALITE_VIRT_XML_H
#define HALITE_VIRT_XML_H

#include <libxml/tree.h>

#include "halite/virt/domain.h"

/* XPaths may use these as the prefixes halite:, clone:, park: and qemu:. */
#define XML_NS_HALITE "urn:halite:libvirt:1"
#define XML_NS_CLONE "urn:halite:clone:1"
#define XML_NS_PARK "urn:halite:park:1"
#define XML_NS_QEMU "http://libvirt.org/schemas/domain/qemu/1.0"

G_DEFINE_AUTOPTR_CLEANUP_FUNC(xmlDoc, xmlFreeDoc)

xmlDoc *xml_parse(const char *text, struct halite_error *err);
/* A document that has a copy of the element as its root. */
xmlDoc *xml_copy_element(xmlNode *element);
char *xml_format(xmlDoc *doc);

/* The domain's description, secrets included. `flags` are virDomainXMLFlags. */
xmlDoc *xml_of_domain(virDomain *domain, unsigned flags, struct halite_error *err);
xmlDoc *xml_of_managed_save(virDomain *domain, struct halite_error *err);
/* The host's capabilities, or NULL. */
xmlDoc *xml_of_host(virConnect *connection);
/* Makes this the domain's persistent definition. */
bool xml_define(virConnect *connection, xmlDoc *doc, struct halite_error *err);
bool xml_define_managed_save(virDomain *domain, xmlDoc *doc, struct halite_error *err);

/* `from` is a document or a node. The array holds xmlNode pointers. */
GPtrArray *xml_find_all(void *from, const char *xpath);
/* The first match and its text, or NULL. */
xmlNode *xml_find(void *from, const char *xpath);
char *xml_text(void *from, const char *xpath);

/* Every match, with its name, as one text: equal for two nodes if all those parts are. */
char *xml_signature(void *from, const char *xpath);

/* Appends an element with attributes given as names and values, ending with NULL. */
xmlNode *xml_add(xmlNode *parent, const char *name, ...) G_GNUC_NULL_TERMINATED;
/* Puts an element in a namespace, which it declares. */
void xml_set_namespace(xmlNode *node, const char *prefix, const char *uri);
void xml_set(xmlNode *node, const char *attribute, const char *value);
/* The same for every match. */
void xml_set_all(void *from, const char *xpath, const char *attribute, const char *value);
/* Replaces all that an element holds, or the value of an attribute. */
void xml_set_text(xmlNode *node, const char *text);
/* Removes every match. */
void xml_remove(void *from, const char *xpath);

/* Declares `element` for each match. `from` may be NULL. */
#define XML_FOR_EACH(element, from, xpath)                                                         \
    for (g_autoptr(GPtrArray) element##_found = (from) ? xml_find_all(from, xpath) : NULL;         \
         element##_found; g_ptr_array_unref(g_steal_pointer(&element##_found)))                    \
        FOR_EACH (xmlNode, element, element##_found)

#endif
