/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The XML of a clone: its template's, with all that two domains of one host cannot share renewed.
 */
#ifndef HALITE_OPS_CLONE_IDENTITY_H
#define HALITE_OPS_CLONE_IDENTITY_H

#include "halite/ops/clone/template.h"

struct identity {
    char *name, *uuid;
    xmlDoc *machine;    /* To restore. Its links are down. */
    xmlDoc *definition; /* To boot from. */
    GPtrArray *disks;   /* Of struct halite_disk, with the overlays named and not made. */
    GPtrArray *files;   /* The paths of all that the clone will have, overlays included. */
};

/*
 * Makes nothing. `overlay_dir` may be NULL. `taken` is the set of the ports and MACs of the
 * batch's other clones, and gets this one's.
 */
struct identity *identity_new(const struct clone_template *t, const char *name,
                              const char *overlay_dir, GHashTable *taken, struct halite_error *err);
void identity_free(struct identity *identity);
DEFINE_AUTO(identity)

/* Adds a phrase for each thing in the XML that all clones of this machine have in common. */
void identity_list_common(xmlDoc *machine, GPtrArray *phrases);

#endif
