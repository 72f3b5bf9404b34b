/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A trace that is accepted names only RAM, and is written back to the same effect. */
#include <string.h>

#include "halite/guest/trace-file.h"
#include "tests/fuzz/fuzz.h"

static bool read_trace(int fd, const struct halite_machine *machine, struct halite_trace *trace)
{
    struct halite_input input = halite_input_from_fd(&fd);
    struct halite_error err;

    require(lseek(fd, 0, SEEK_SET) == 0);
    return halite_trace_file_read(&input, machine, trace, &err);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct halite_trace first = { 0 }, second = { 0 };
    struct halite_error err;
    AUTO(halite_machine) *machine = halite_machine_new("pc", &err);
    AUTO_CLOSE int in = memory_file(data, size);

    require(machine && halite_machine_add_block(machine, "pc.ram", 5 * MIB, &err) &&
            halite_machine_add_block(machine, "a #\xff", 8 * KIB, &err));
    if (read_trace(in, machine, &first)) {
        AUTO_CLOSE int out = memory_file(NULL, 0);

        require(halite_trace_file_write(out, &first, machine, &err));
        require(read_trace(out, machine, &second) && second.count == first.count);
        require(!first.count ||
                !memcmp(first.touches, second.touches, first.count * sizeof(*first.touches)));
    }
    halite_trace_clear(&first);
    halite_trace_clear(&second);
    return 0;
}
