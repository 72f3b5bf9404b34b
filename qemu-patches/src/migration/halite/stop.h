/*
 * Requests to stop a guest that a save has stopped already
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_STOP_H
#define QEMU_MIGRATION_HALITE_STOP_H

#include "qapi/qapi-types-run-state.h"

/*
 * Name the variable that says which state the guest goes back to from
 * finish-migrate, for such requests to change; or NULL to drop them.
 */
void qemu_halite_stop_record_in(RunState *state);

#endif
