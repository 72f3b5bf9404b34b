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
/* NULL unless the root has this name. */
xmlNode *halite_reply_root(halite_reply *reply, const char *name);

/* The first child of that name; the next sibling of the same name. */
xmlNode *halite_reply_first(xmlNode *parent, const char *name);
xmlNode *halite_reply_next(xmlNode *node);

/* Of the first child of that name; "" if there is none. It is the reply's. */
const char *halite_reply_text(xmlNode *parent, const char *name);

#endif
