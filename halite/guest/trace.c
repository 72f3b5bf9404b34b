/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/guest/trace.h"

#include "halite/base/util.h"

bool halite_trace_add(struct halite_trace *trace, struct halite_touch touch,
                      struct halite_error *err)
{
    return APPEND(trace->touches, trace->count, trace->capacity, touch, err);
}

void halite_trace_clear(struct halite_trace *trace)
{
    free(trace->touches);
    *trace = (struct halite_trace){ 0 };
}

void halite_trace_take(struct halite_trace *to, struct halite_trace *from)
{
    struct halite_trace spare = { .touches = to->touches, .capacity = to->capacity };

    *to = *from;
    *from = spare;
}

void halite_trace_name_cpus(struct halite_trace *trace, struct halite_cpu_threads threads)
{
    for (size_t i = 0; i < trace->count; i++) {
        uint32_t cpu = 0;

        while (cpu < threads.count && threads.ids[cpu] != trace->touches[i].cpu) {
            cpu++;
        }
        trace->touches[i].cpu = cpu < threads.count ? cpu : HALITE_UNKNOWN_CPU;
    }
}

bool halite_trace_append(struct halite_trace *to, const struct halite_machine *to_machine,
                         const struct halite_trace *from, const struct halite_machine *from_machine,
                         struct halite_error *err)
{
    const struct halite_ram_block *last = NULL, *target = NULL;

    for (size_t i = 0; i < from->count; i++) {
        struct halite_touch touch = from->touches[i];
        const struct halite_ram_block *source = halite_machine_block_of(from_machine, touch.page);

        if (!source) {
            continue;
        }
        if (source != last) {
            target = halite_machine_block_named(to_machine, source->name);
            last = source;
        }
        uint32_t index = touch.page - source->first_page;

        if (target && index < target->page_count) {
            touch.page = target->first_page + index;
            if (!halite_trace_add(to, touch, err)) {
                return false;
            }
        }
    }
    return true;
}
