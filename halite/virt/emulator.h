/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Finds Halite's QEMU, and asks it whether it can run a domain. */
#ifndef HALITE_VIRT_EMULATOR_H
#define HALITE_VIRT_EMULATOR_H

#include "halite/virt/xml.h"

/* Its path: beside this program, or on the PATH. */
char *emulator_find(struct halite_error *err);

/* Fails unless this local program has the halite object. */
bool emulator_check_is_ours(const char *emulator, struct halite_error *err);

/*
 * Fails if the domain's emulator lacks something that the domain needs. On another host it cannot
 * be asked, and only libvirt's own knowledge of it counts.
 */
bool emulator_check_runs(virConnect *connection, xmlDoc *doc, struct halite_error *err);

/* Fails if a disk has an image in a format that keeps the emulator from saving the domain. */
bool emulator_check_saves(virConnect *connection, xmlDoc *doc, struct halite_error *err);

/*
 * The command line that libvirt would give it. Some good domains have none until they start, so a
 * failure means something only beside a success for a like domain.
 */
char *emulator_command_line(virConnect *connection, xmlDoc *doc, struct halite_error *err);

#endif
