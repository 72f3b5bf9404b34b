/*
 * The order of access that is known from earlier, for later saves
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_ORDER_H
#define QEMU_MIGRATION_HALITE_ORDER_H

#include <halite/guest/trace.h>

/* Keep what a trace, or the restore, learnt.  Both take @trace. */
void qemu_halite_order_set_recent(struct halite_trace *trace,
                                  const struct halite_machine *machine);
void qemu_halite_order_set_carried(struct halite_trace *trace,
                                   const struct halite_machine *machine);

/* Append both to @trace, the recent first, in @machine's page numbers. */
void qemu_halite_order_get(struct halite_trace *trace,
                           const struct halite_machine *machine);

#endif
