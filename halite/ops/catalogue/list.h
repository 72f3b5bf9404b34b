/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Lists the checkpoints of a domain, of the host or of a remote. */
#ifndef HALITE_OPS_CATALOGUE_LIST_H
#define HALITE_OPS_CATALOGUE_LIST_H

#include "halite/text/json.h"

/* Any member may be NULL. */
struct list_request {
    const char *uri;
    const char *operand; /* DOMAIN, URL or URL/DOMAIN@NAME; without it, all of the host's. */
    const char *key_file;
};

struct listing {
    json_object *json;     /* As in halite-list(1). */
    char *place;           /* The URL, or the directory of the catalogues. */
    unsigned unread_count; /* What cannot be read gets a warning, and does not hide the rest. */
};

struct listing *list_checkpoints(const struct list_request *request, struct halite_error *err);
void listing_free(struct listing *listing);
DEFINE_AUTO(listing)

#endif
