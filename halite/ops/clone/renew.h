/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Runs renew.sh in a guest, and reads what it prints. None of that is trusted.
 *
 *   @done STEP
 *   @failed STEP          the last line before it that has no @ says why
 *   @nic MAC VERSION      the guest has this MAC, and awaits an address of IP version 4 or 6, or 0
 *   @unused               it has a NIC without a driver
 *   @static ADDRESS FILE  that file gives it one of the template's addresses
 *   @pending              there is work for when the links are up
 *   @hook                 it has a hook
 */
#ifndef HALITE_OPS_CLONE_RENEW_H
#define HALITE_OPS_CLONE_RENEW_H

#include "halite/virt/xml.h"

/* In the guest. */
#define CLONE_HOOK "/etc/halite/clone-hook"

enum clone_step {
    STEP_ENTROPY,
    STEP_HOST_NAME,
    STEP_MACHINE_ID,
    STEP_SSH_KEYS,
    STEP_MAC,
    STEP_SERVICES,
    STEP_CLOCK,
    STEP_LEASE,
    STEP_HOOK,
    STEP_COUNT
};

struct renew_report {
    bool is_done[STEP_COUNT];
    char *failures[STEP_COUNT]; /* Why, or NULL. */
    GHashTable *nics;           /* From a MAC to the IP version, as a pointer. */
    unsigned unused_nics;
    GPtrArray *static_addresses;
    char *static_file; /* That of the first of those. */
    bool has_pending, has_hook;
};

const char *clone_step_name(enum clone_step step);

/* `words` are one of the script's functions and its arguments, and end with NULL. */
struct renew_report *renew_run(virDomain *domain, const char *const *words, unsigned timeout_s,
                               struct halite_error *err);
void renew_report_free(struct renew_report *report);
DEFINE_AUTO(renew_report)

/* Fails if the guest has a static address on a network that the domain shares with others. */
bool renew_check_static(const struct renew_report *report, xmlDoc *live, struct halite_error *err);

/* Fails, with the remedy, if clones of this running guest could not be given their own identity. */
bool renew_inspect(virDomain *domain, xmlDoc *live, struct halite_error *err);

#endif
