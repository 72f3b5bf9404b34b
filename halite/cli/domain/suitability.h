/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What can be told of a domain before it is started in Halite's QEMU. */
#ifndef HALITE_DOMAIN_SUITABILITY_H
#define HALITE_DOMAIN_SUITABILITY_H

#include "halite/cli/domain/xml.h"

/* The path of our QEMU: beside this program, or on the PATH. */
char *find_emulator(struct halite_error *err);

/* Fails unless `emulator` can run the domain. */
bool check_runnable(virConnect *connection, xmlDoc *doc, const char *emulator,
                    struct halite_error *err);

/* Fails if the domain has something that keeps saves and restores from being lazy. */
bool check_lazy(xmlDoc *doc, struct halite_error *err);

#endif
