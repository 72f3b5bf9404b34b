/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Makes the guest of a running clone a machine of its own, as far as it can be. For any thread. */
#ifndef HALITE_OPS_CLONE_FINISH_H
#define HALITE_OPS_CLONE_FINISH_H

#include "halite/virt/xml.h"

/* In the guest. */
#define CLONE_HOOK "/etc/halite/clone-hook"

/* All are arrays of strings, which it owns. */
struct finish {
    GPtrArray
        *renewed; /* Of "clock", "entropy", "hostname", "machine-id", "mac", "lease", "hook". */
    GPtrArray *addresses; /* IPv4, of the NICs that were plugged again. */
    GPtrArray *notes;     /* What is still the template's, and why. */
};

void finish_init(struct finish *finish);
void finish_clear(struct finish *finish);

/* Most steps that fail only leave a note. It fails if the hook does, or a NIC is lost. */
bool finish_clone(virDomain *domain, bool keeps_clock, struct finish *finish,
                  struct halite_error *err);

#endif
