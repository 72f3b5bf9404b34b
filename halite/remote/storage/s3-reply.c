/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/storage/s3-reply.h"

#include <libxml/parser.h>

halite_reply *halite_reply_parse(const GByteArray *body)
{
    int options = XML_PARSE_NONET | XML_PARSE_NOERROR | XML_PARSE_NOWARNING | XML_PARSE_NOCDATA;
    guint start = 0;

    /* A server that takes long sends spaces to keep the connection. */
    while (start < body->len && g_ascii_isspace(body->data[start])) {
        start++;
    }
    if (start == body->len) {
        return NULL;
    }
    g_autoptr(halite_reply) reply = xmlReadMemory((const char *)body->data + start,
                                                  (int)(body->len - start), NULL, NULL, options);

    return reply && !reply->intSubset ? g_steal_pointer(&reply) : NULL;
}

static xmlNode *seek(xmlNode *node, const char *name)
{
    while (node && (node->type != XML_ELEMENT_NODE || !xmlStrEqual(node->name, BAD_CAST name))) {
        node = node->next;
    }
    return node;
}

xmlNode *halite_reply_first(void *parent, const char *name)
{
    return parent ? seek(((xmlNode *)parent)->children, name) : NULL;
}

xmlNode *halite_reply_next(xmlNode *node)
{
    return seek(node->next, (const char *)node->name);
}

const char *halite_reply_text(xmlNode *parent, const char *name)
{
    xmlNode *child = halite_reply_first(parent, name);

    return child && xmlNodeIsText(child->children) ? (const char *)child->children->content : "";
}
