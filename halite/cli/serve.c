/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite serve */
#include "halite/cli/command.h"
#include "halite/service/service.h"

static const char *worker;

static const char *find_misuse(char **operands)
{
    return !worker == !operands[0] ? NULL : "serve takes no arguments but with --worker";
}

static bool run(char **operands, struct halite_error *err)
{
    setvbuf(stderr, NULL, _IOLBF, 0); /* Processes share their logs. */
    return worker ? service_run_worker(worker, operands[0], err) : service_run(err);
}

static const struct command_option options[] = {
    { "worker", "KIND", "internal: do one kind of work for the domain UUID", .text = &worker },
    { 0 },
};

const struct command serve_command = {
    .summary = "do the work that outlasts a command (starts by itself)",
    .operands = "[UUID]",
    .description =
        "Parks and wakes guests, starts scheduled runs, fetches the data of guests that are\n"
        "restored from a bucket, and removes the files of ephemeral clones and of deleted\n"
        "templates. systemd starts it, or else the command that needs it. It ends when it has\n"
        "nothing left to do.",
    .examples = "  systemctl status halite-serve\n",
    .options = options,
    .find_misuse = find_misuse,
    .run = run,
};
