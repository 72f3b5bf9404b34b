/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A saved guest on its way from one format to another. Its memory stays in a file. */
#ifndef HALITE_GUEST_H
#define HALITE_GUEST_H

#include "halite/convert/page-store.h"
#include "halite/convert/progress.h"
#include "halite/guest/trace.h"

struct halite_guest {
    struct halite_machine *machine;
    struct halite_page_store *store;
    struct halite_trace trace;
};

void halite_guest_free(struct halite_guest *guest);

#endif
