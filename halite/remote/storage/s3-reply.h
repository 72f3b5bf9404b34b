/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The XML of a server's replies. Each function takes NULL for an element that is not there. */
#ifndef HALITE_REMOTE_STORAGE_S3_REPLY_H
#define HALITE_REMOTE_STORAGE_S3_REPLY_H

#include "halite/base/glib.h"

#include <libxml/tree.h>

typedef xmlDoc halite_reply;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(halite_reply, xmlFreeDoc)

/* NULL unless it is whole and well formed. */
halite_reply *halite_reply_parse(const GByteArray *body);

/* The first child of that name, of an element or a reply; the next sibling of the same name. */
xmlNode *halite_reply_first(void *parent, const char *name);
xmlNode *halite_reply_next(xmlNode *node);
#define REPLY_FOR_EACH(child, parent, name)                                                        \
    for (xmlNode *child = halite_reply_first(parent, name); child; child = halite_reply_next(child))

/* Of the first child of that name; "" if there is none. It is the reply's. */
const char *halite_reply_text(xmlNode *parent, const char *name);

#endif
