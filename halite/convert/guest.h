/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A saved guest on its way from one format to another. Its memory stays in a file. */
#ifndef HALITE_GUEST_H
#define HALITE_GUEST_H

#include "halite/base/util.h"
#include "halite/convert/page-store.h"
#include "halite/guest/trace.h"

struct halite_guest {
    struct halite_machine *machine;
    struct halite_page_store *store;
    struct halite_trace trace;
};

static inline void halite_guest_free(struct halite_guest *guest)
{
    if (guest) {
        halite_machine_free(guest->machine);
        halite_page_store_free(guest->store);
        halite_trace_clear(&guest->trace);
        free(guest);
    }
}
DEFINE_AUTO(halite_guest)

#endif
