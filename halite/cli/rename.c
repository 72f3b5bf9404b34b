/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite rename */
#include "halite/ops/catalogue/rename.h"

#include "halite/cli/command.h"

static struct rename_request request;

static void print_renamed(json_object *report)
{
    say("Renamed %s@%s to %s%s.", json_text(report, "domain"), json_text(report, "old_name"),
        json_text(report, "name"),
        json_flag(report, "replaced") ? ", and deleted the checkpoint that had that name" : "");
}

static bool run(char **operands, struct halite_error *err)
{
    request.uri = common.uri;
    request.checkpoint = operands[0];
    request.name = operands[1];
    return command_print(rename_checkpoint(&request, err), print_renamed);
}

static const struct command_option options[] = {
    { "force", .help = "replace the checkpoint that has the new name", .flag = &request.force },
    { 0 },
};

const struct command rename_command = {
    .summary = "give a checkpoint another name",
    .operands = "DOMAIN@NAME NEW-NAME",
    .description = "Renames a checkpoint in the catalogue. Its clones run on, and so do those of\n"
                   "a checkpoint that it replaces, which goes with the last of them.",
    .examples = "  halite rename --force web@tested warm\n",
    .options = options,
    .is_job = true,
    .run = run,
};
