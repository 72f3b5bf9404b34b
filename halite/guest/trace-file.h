/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Traces as text files, which restores write and `halite convert --trace` reads. */
#ifndef HALITE_TRACE_FILE_H
#define HALITE_TRACE_FILE_H

#include "halite/base/io.h"
#include "halite/guest/trace.h"

bool halite_trace_file_write(int fd, const struct halite_trace *trace,
                             const struct halite_machine *machine, struct halite_error *err);

/* Appends to `trace`. Fails if the file names memory that the machine does not have. */
bool halite_trace_file_read(const struct halite_input *input, const struct halite_machine *machine,
                            struct halite_trace *trace, struct halite_error *err);

#endif
