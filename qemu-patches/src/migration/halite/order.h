/*
 * The order of access that is known from earlier, for later saves
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_ORDER_H
#define QEMU_MIGRATION_HALITE_ORDER_H

#include <halite/guest/trace.h>

/* Keep the order that the restore, or a trace, has left.  Takes @trace. */
void qemu_halite_order_set(struct halite_trace *trace,
                           const struct halite_machine *machine);

/* Append it to @trace, in @machine's page numbers. */
void qemu_halite_order_get(struct halite_trace *trace,
                           const struct halite_machine *machine);

#endif
