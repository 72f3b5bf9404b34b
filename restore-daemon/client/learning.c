/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/client/learning.h"

#include "halite/base/output.h"
#include "halite/base/util.h"
#include "halite/guest/trace-aging.h"
#include "halite/guest/trace-file.h"
#include "restore-daemon/client/misses.h"

DEFINE_AUTO(halite_output)

void halite_learning_clear(struct halite_learning *learning)
{
    halite_trace_clear(&learning->recorded);
    halite_trace_clear(&learning->missed);
    halite_trace_clear(&learning->order);
}

void halite_learning_add(struct halite_learning *learning, struct halite_trace *touches,
                         bool recorded)
{
    struct halite_error ignored;

    halite_trace_name_cpus(touches, learning->cpu_threads);
    halite_trace_append(recorded ? &learning->recorded : &learning->missed, learning->machine,
                        touches, learning->machine, &ignored);
}

bool halite_learning_write(const struct halite_learning *learning, const char *path,
                           struct halite_error *err)
{
    AUTO(halite_output) *output = halite_output_open(path, err);

    return output &&
           halite_trace_file_write(halite_output_fd(output), &learning->recorded, learning->machine,
                                   err) &&
           halite_output_commit(output, err);
}

bool halite_learning_conclude(struct halite_learning *learning, struct halite_reader *reader,
                              bool guest_ran, struct halite_error *err)
{
    struct halite_trace *order = &learning->order, lacked = { 0 };
    uint32_t size = halite_reader_info(reader)->memory_block_pages;
    struct halite_news recorded = { &learning->recorded, HALITE_SAW_ALL, size };
    struct halite_news missed = { &lacked, HALITE_SAW_MISSES, size };
    bool good = halite_reader_trace(reader, order, err);

    /* What devices and the monitor touch in a paused guest says nothing of its work. */
    if (guest_ran) {
        good &=
            halite_trace_age(order, learning->machine, recorded, err) &&
            halite_misses_interpret(reader, &learning->missed, &lacked, &missed.evidence, err) &&
            halite_trace_age(order, learning->machine, missed, err);
    }
    halite_trace_clear(&lacked);
    return good;
}
