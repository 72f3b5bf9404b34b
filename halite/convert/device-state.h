/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The little that Halite reads in QEMU's device sections. It never changes them. */
#ifndef HALITE_DEVICE_STATE_H
#define HALITE_DEVICE_STATE_H

#include "halite/guest/machine.h"

#define HALITE_CMOS_BYTES 128

/* Fails unless the state ends as a finished save does. */
bool halite_device_state_check(const struct halite_blob *body, struct halite_error *err);

/* Adds the vCPUs of machine->state_body: none, if the stream does not describe them. */
bool halite_device_state_add_cpus(struct halite_machine *machine, struct halite_error *err);

/* The memory of the real-time clock, or NULL. */
const uint8_t *halite_device_state_cmos(const struct halite_blob *body);

/* Whether the guest has a balloon that tells QEMU which pages need not be sent. */
bool halite_device_state_hints_free_pages(const struct halite_blob *body);

#endif
