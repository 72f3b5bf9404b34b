/*
 * The order of access that is known from earlier, for later saves
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "order.h"

/* A trace, and the RAM blocks that its page numbers refer to. */
typedef struct HaliteOrder {
    struct halite_trace trace;
    struct halite_machine *machine;
} HaliteOrder;

static HaliteOrder recent;      /* From the latest trace */
static HaliteOrder carried;     /* From the restore */

static void order_set(HaliteOrder *order, struct halite_trace *trace,
                      const struct halite_machine *machine)
{
    struct halite_error ignored;    /* A missing block costs only order */

    halite_trace_take(&order->trace, trace);
    halite_trace_clear(trace);
    halite_machine_free(order->machine);
    order->machine = halite_machine_new("", &ignored);
    for (size_t i = 0; order->machine && i < machine->block_count; i++) {
        halite_machine_add_block(order->machine, machine->blocks[i].name,
                                 machine->blocks[i].page_count *
                                 HALITE_PAGE_BYTES, &ignored);
    }
}

void qemu_halite_order_set_recent(struct halite_trace *trace,
                                  const struct halite_machine *machine)
{
    order_set(&recent, trace, machine);
}

void qemu_halite_order_set_carried(struct halite_trace *trace,
                                   const struct halite_machine *machine)
{
    order_set(&carried, trace, machine);
}

static void order_append(const HaliteOrder *order, struct halite_trace *trace,
                         const struct halite_machine *machine)
{
    struct halite_error ignored;

    if (order->machine) {
        halite_trace_append(trace, machine, &order->trace, order->machine,
                            &ignored);
    }
}

void qemu_halite_order_get(struct halite_trace *trace,
                           const struct halite_machine *machine)
{
    order_append(&recent, trace, machine);
    order_append(&carried, trace, machine);
}
