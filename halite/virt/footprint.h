/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* How much of a running clone's memory is its own. */
#ifndef HALITE_VIRT_FOOTPRINT_H
#define HALITE_VIRT_FOOTPRINT_H

#include "halite/virt/connection.h"

struct footprint {
    bool is_shared;         /* Its RAM is a mapping of a template, */
    uint64_t shared_bytes;  /* of which it has mapped this much. */
    uint64_t private_bytes; /* Resident; QEMU's own included. */
};

/* From /proc, so it takes the domain's host and, for qemu:///system, root. */
bool footprint_of(virDomain *domain, struct footprint *footprint, struct halite_error *err);
/* Only `is_shared`, which takes no walk through the page tables. */
bool footprint_find_template(virDomain *domain, struct footprint *footprint,
                             struct halite_error *err);

/* Whether a running clone of the same checkpoint keeps this clone's template in memory. */
bool footprint_has_sibling(virDomain *clone);

#endif
