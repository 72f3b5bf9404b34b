/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Finds the layers that something other than the catalogue needs, which must stay as they are. */
#ifndef HALITE_OPS_MERGE_EXTERNAL_USERS_H
#define HALITE_OPS_MERGE_EXTERNAL_USERS_H

#include "halite/ops/history/history.h"

/* Fails if it cannot be sure to have found them all. */
struct external_users *external_users_find(const struct history *h, struct halite_error *err);
void external_users_free(struct external_users *external_users);
DEFINE_AUTO(external_users)

/* Words that follow "because", or NULL if nothing needs the layer. */
const char *external_users_reason(const struct external_users *external_users, const char *path);

#endif
