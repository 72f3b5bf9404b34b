/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite doctor's checks of a domain, running or not. */
#ifndef HALITE_OPS_DOMAIN_DOCTOR_DOMAIN_H
#define HALITE_OPS_DOMAIN_DOCTOR_DOMAIN_H

#include "halite/ops/domain/findings.h"

/* The XML of the machine that runs, or that would at the next start: a managed save has its own. */
xmlDoc *doctor_domain_xml(virDomain *domain, struct halite_error *err);

void doctor_check_domain(struct doctor *d);

/* Whether QEMU gets the file itself when this libvirt restores one in the raw format. */
bool doctor_check_raw_format(virConnect *connection, bool has_daemon, struct halite_error *err);

#endif
