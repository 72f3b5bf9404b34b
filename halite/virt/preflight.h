/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Finds out beforehand what would keep libvirt from restoring a file on this host. */
#ifndef HALITE_VIRT_PREFLIGHT_H
#define HALITE_VIRT_PREFLIGHT_H

#include "halite/virt/save-file.h"

/* What is sure to fail: the domain has another name by now, or a disk's chain is too long. */
bool preflight_check_file(virConnect *connection, const struct save_file *file,
                          struct halite_error *err);

/*
 * Whether the host has the files, networks and secrets that the XML names, and libvirt and QEMU
 * could run it in the place of `running`. A hook of libvirt's might yet supply what is missing, so
 * where no guest is at stake it is better just to try.
 */
bool preflight_check_replacement(virDomain *running, const struct save_file *file,
                                 struct halite_error *err);

/*
 * Whether the kernel, firmware and other files are there that QEMU reads as it starts. `subject` is
 * for the message, such as "the checkpoint".
 */
bool preflight_check_boot_files(xmlDoc *doc, const char *subject, struct halite_error *err);
/* The same, with the read-only disks. Without a connection, volumes go unchecked. */
bool preflight_check_read_only(virConnect *connection, xmlDoc *doc, const char *subject,
                               struct halite_error *err);

#endif
