/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Finds out beforehand what would keep libvirt from restoring a file on this host. */
#ifndef HALITE_DOMAIN_PREFLIGHT_H
#define HALITE_DOMAIN_PREFLIGHT_H

#include "halite/cli/domain/save-file.h"

/* The quick checks: the domain's name, and the files, networks and secrets that its XML names. */
bool preflight_check_host(virConnect *connection, const struct save_file *file,
                          struct halite_error *err);

/* Asks libvirt and QEMU whether they could run it in the place of `running`. */
bool preflight_check_machine(virDomain *running, const struct save_file *file,
                             struct halite_error *err);

#endif
