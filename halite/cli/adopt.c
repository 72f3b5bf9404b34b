/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite adopt */
#include "halite/ops/checkpoint/adopt.h"

#include "halite/cli/command.h"

static struct adopt_request request;

static void print_adopted(json_object *report)
{
    say("Adopted %s as %s@%s.", request.file, json_text(report, "domain"),
        json_text(report, "name"));
}

static bool run(char **operands, struct halite_error *err)
{
    request.uri = common.uri;
    request.file = operands[0];
    return command_print(checkpoint_adopt(&request, err), print_adopted);
}

static const struct command_option options[] = {
    { "name", "NAME", "its name in the catalogue (default: the time of FILE)",
      .text = &request.name },
    { "description", "TEXT", "a note for 'halite list'", .text = &request.description },
    { "move", .help = "remove FILE, and give its disks to the catalogue", .flag = &request.move },
    { "trust-disks", .help = "accept frozen disks that seem to have changed",
      .flag = &request.trust_disks },
    { 0 },
};

const struct command adopt_command = {
    .summary = "bring a checkpoint file into the catalogue",
    .operands = "FILE",
    .description =
        "Copies a checkpoint file into its domain's catalogue. FILE keeps working, and its\n"
        "frozen disks are never merged or deleted, unless you give --move.",
    .examples = "  halite adopt --move --name before-upgrade before-upgrade.sav\n",
    .options = options,
    .is_job = true,
    .run = run,
};
