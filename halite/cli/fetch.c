/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite fetch, which only halite restore runs. */
#include "halite/cli/commands.h"
#include "halite/ops/transfer/fetcher.h"

static bool run(char **operands, struct halite_error *err)
{
    return fetcher_run(operands[0], operands[1], err);
}

const struct command fetch_command = {
    .name = "fetch",
    .operands = "URL PID-FILE",
    .min_operands = 2,
    .max_operands = 2,
    .run = run,
};
