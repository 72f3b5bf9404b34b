/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/convert/guest.h"

#include <stdlib.h>

void halite_guest_free(struct halite_guest *guest)
{
    if (guest) {
        halite_machine_free(guest->machine);
        halite_page_store_free(guest->store);
        halite_trace_clear(&guest->trace);
        free(guest);
    }
}
