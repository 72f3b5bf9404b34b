/*
 * The order of access that is known from earlier, for later saves
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "order.h"

/* The order, and the RAM blocks that its page numbers refer to. */
static struct {
    struct halite_trace trace;
    struct halite_machine *machine;
} order;

void qemu_halite_order_set(struct halite_trace *trace,
                           const struct halite_machine *machine)
{
    struct halite_error ignored;    /* A missing block costs only order */

    halite_trace_take(&order.trace, trace);
    halite_trace_clear(trace);
    halite_machine_free(order.machine);
    order.machine = halite_machine_new("", &ignored);
    if (order.machine) {
        halite_machine_add_blocks_of(order.machine, machine, &ignored);
    }
}

void qemu_halite_order_get(struct halite_trace *trace,
                           const struct halite_machine *machine)
{
    struct halite_error ignored;

    if (order.machine) {
        halite_trace_append(trace, machine, &order.trace, order.machine,
                            &ignored);
    }
}
