/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Finds the layers that something other than the catalogue needs, which must stay as they are. */
#ifndef HALITE_HISTORY_OUTSIDERS_H
#define HALITE_HISTORY_OUTSIDERS_H

#include "halite/cli/history/subject.h"

/* Fails if it cannot be sure to have found them all. */
struct outsiders *outsiders_find(const struct history *h, struct halite_error *err);
void outsiders_free(struct outsiders *outsiders);
DEFINE_AUTO(outsiders)

/* Words that follow "because", or NULL if nothing needs the layer. */
const char *outsiders_reason(const struct outsiders *outsiders, const char *path);

/*
 * Fails if the domain has an internal snapshot. Reverting to one writes to the image that holds it,
 * and it is out of reach once the domain has left that image.
 */
bool check_no_internal_snapshot(virDomain *domain, struct halite_error *err);

#endif
