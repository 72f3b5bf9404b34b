/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/client/learning.h"

#include "halite/base/output.h"
#include "halite/base/util.h"
#include "halite/guest/trace-file.h"

DEFINE_AUTO(halite_output)

void halite_learning_clear(struct halite_learning *learning)
{
    halite_trace_clear(&learning->recorded);
    halite_trace_clear(&learning->stored);
    halite_trace_clear(&learning->missed);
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

bool halite_learning_order(const struct halite_learning *learning, struct halite_trace *order,
                           struct halite_error *err)
{
    const struct halite_machine *machine = learning->machine;

    return halite_trace_append(order, machine, &learning->recorded, machine, err) &&
           halite_trace_append(order, machine, &learning->stored, machine, err) &&
           halite_trace_append(order, machine, &learning->missed, machine, err);
}
