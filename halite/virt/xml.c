/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/xml.h"

#include <libxml/parser.h>
#include <libxml/xpathInternals.h>

G_DEFINE_AUTOPTR_CLEANUP_FUNC(xmlXPathContext, xmlXPathFreeContext)
G_DEFINE_AUTOPTR_CLEANUP_FUNC(xmlXPathObject, xmlXPathFreeObject)

xmlDoc *xml_parse(const char *text, struct halite_error *err)
{
    g_autoptr(xmlDoc) doc = xmlReadDoc(BAD_CAST text, NULL, "UTF-8",
                                       XML_PARSE_NONET | XML_PARSE_NOERROR | XML_PARSE_NOWARNING);

    /* libvirt writes no DTD, and the entities of one could expand without bound. */
    if (!doc || doc->intSubset) {
        return halite_fail_null(err, HALITE_CORRUPT, "the XML is malformed");
    }
    return g_steal_pointer(&doc);
}

xmlDoc *xml_copy_element(xmlNode *element)
{
    xmlDoc *doc = xmlNewDoc(NULL);

    xmlDocSetRootElement(doc, xmlDocCopyNode(element, doc, 1));
    return doc;
}

static char *take_string(xmlChar *text)
{
    char *copy = g_strdup((char *)text);

    xmlFree(text);
    return copy;
}

char *xml_format(xmlDoc *doc)
{
    xmlBuffer *buffer = xmlBufferCreate();

    xmlNodeDump(buffer, doc, xmlDocGetRootElement(doc), 0, 0);
    char *text = g_strconcat((const char *)xmlBufferContent(buffer), "\n", NULL);

    xmlBufferFree(buffer);
    return text;
}

xmlDoc *xml_of_domain(virDomain *domain, unsigned flags, struct halite_error *err)
{
    g_autofree char *text = virDomainGetXMLDesc(domain, flags | VIR_DOMAIN_XML_SECURE);

    return text ? xml_parse(text, err) : virt_fail_null(err, "cannot read the domain's XML");
}

xmlDoc *xml_of_managed_save(virDomain *domain, struct halite_error *err)
{
    g_autofree char *text =
        virDomainManagedSaveGetXMLDesc(domain, VIR_DOMAIN_SAVE_IMAGE_XML_SECURE);

    return text ? xml_parse(text, err)
                : virt_fail_null(err, "cannot read the domain's managed save");
}

xmlDoc *xml_of_host(virConnect *connection)
{
    g_autofree char *text = virConnectGetCapabilities(connection);

    return text ? xml_parse(text, IGNORE_ERROR) : NULL;
}

bool xml_define(virConnect *connection, xmlDoc *doc, struct halite_error *err)
{
    g_autofree char *text = xml_format(doc);
    g_autoptr(virDomain) domain = virDomainDefineXML(connection, text);

    return domain || virt_fail(err, "libvirt refuses the new definition");
}

bool xml_define_managed_save(virDomain *domain, xmlDoc *doc, struct halite_error *err)
{
    g_autofree char *text = xml_format(doc);

    return virDomainManagedSaveDefineXML(domain, text, 0) == 0 ||
           virt_fail(err, "libvirt refuses to change the managed save");
}

GPtrArray *xml_find_all(void *from, const char *xpath)
{
    xmlNode *node = from;
    GPtrArray *found = g_ptr_array_new();
    g_autoptr(xmlXPathContext) context = xmlXPathNewContext(node->doc);

    xmlXPathRegisterNs(context, BAD_CAST "halite", BAD_CAST XML_NS_HALITE);
    xmlXPathRegisterNs(context, BAD_CAST "clone", BAD_CAST XML_NS_CLONE);
    xmlXPathRegisterNs(context, BAD_CAST "park", BAD_CAST XML_NS_PARK);
    xmlXPathRegisterNs(context, BAD_CAST "qemu", BAD_CAST XML_NS_QEMU);
    g_autoptr(xmlXPathObject) result = xmlXPathNodeEval(node, BAD_CAST xpath, context);

    for (int i = 0; result && result->nodesetval && i < result->nodesetval->nodeNr; i++) {
        g_ptr_array_add(found, result->nodesetval->nodeTab[i]);
    }
    return found;
}

xmlNode *xml_find(void *from, const char *xpath)
{
    g_autoptr(GPtrArray) found = xml_find_all(from, xpath);

    return found->len ? found->pdata[0] : NULL;
}

char *xml_text(void *from, const char *xpath)
{
    xmlNode *node = xml_find(from, xpath);

    return node ? take_string(xmlNodeGetContent(node)) : NULL;
}

char *xml_signature(void *from, const char *xpath)
{
    GString *text = g_string_new(NULL);

    XML_FOR_EACH (node, from, xpath) {
        g_autofree char *value = take_string(xmlNodeGetContent(node));

        g_string_append_printf(text, "%s=%s\n", (const char *)node->name, value);
    }
    return g_string_free(text, false);
}

xmlNode *xml_add(xmlNode *parent, const char *name, ...)
{
    xmlNode *node = xmlNewChild(parent, NULL, BAD_CAST name, NULL);
    va_list args;

    va_start(args, name);
    for (const char *attribute; (attribute = va_arg(args, const char *));) {
        xml_set(node, attribute, va_arg(args, const char *));
    }
    va_end(args);
    return node;
}

void xml_set_namespace(xmlNode *node, const char *prefix, const char *uri)
{
    xmlSetNs(node, xmlNewNs(node, BAD_CAST uri, BAD_CAST prefix));
}

void xml_set(xmlNode *node, const char *attribute, const char *value)
{
    xmlSetProp(node, BAD_CAST attribute, BAD_CAST value);
}

void xml_set_all(void *from, const char *xpath, const char *attribute, const char *value)
{
    XML_FOR_EACH (element, from, xpath) {
        xml_set(element, attribute, value);
    }
}

void xml_set_text(xmlNode *node, const char *text)
{
    /* This one would take an ampersand for the start of an entity. */
    xmlNodeSetContent(node, NULL);
    xmlAddChild(node, xmlNewDocText(node->doc, BAD_CAST text));
}

void xml_remove(void *from, const char *xpath)
{
    g_autoptr(GPtrArray) found = xml_find_all(from, xpath);

    /* Backwards, so that children go before their parents. */
    for (guint i = found->len; i > 0; i--) {
        xmlUnlinkNode(found->pdata[i - 1]);
        xmlFreeNode(found->pdata[i - 1]);
    }
}
