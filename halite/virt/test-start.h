/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Finds out whether a machine starts, while its domain still runs: libvirt starts a copy of it,
 * paused, and destroys that again. No list of checks can know all that QEMU's arguments and
 * libvirt's hooks need. And what they lack would keep the running guest from coming back too.
 */
#ifndef HALITE_VIRT_TEST_START_H
#define HALITE_VIRT_TEST_START_H

#include "halite/virt/xml.h"

/*
 * `disks` are the machine's struct halite_disk that are on new overlays, which stay empty. It
 * passes if the copy fails only for want of something that the running guest holds.
 */
bool test_start(virConnect *connection, xmlDoc *machine, const GPtrArray *disks,
                struct halite_error *err);

#endif
