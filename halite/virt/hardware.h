/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Makes a domain's definition fit a machine that is restored, so that the guest finds at its next
 * boot the disks and devices that it has now. Settings, such as the memory size, stay as they are.
 */
#ifndef HALITE_VIRT_HARDWARE_H
#define HALITE_VIRT_HARDWARE_H

#include "halite/virt/disks.h"

/* `disks` are the machine's frozen ones. Adds a line to `notes` for each device that comes or goes.
 */
void hardware_match(xmlDoc *definition, xmlDoc *machine, const GPtrArray *disks, GPtrArray *notes);

#endif
