/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite prune */
#include "halite/cli/command.h"
#include "halite/cli/delete.h"

static struct delete_request request;
static uint32_t keep[HALITE_RETENTION_RULES];

static bool run(char **operands, struct halite_error *err)
{
    g_autoptr(json_object) result = NULL;

    request.uri = common.uri;
    bool is_done = prune_checkpoints(&request, operands[0], keep, &result, err);

    print_deleted(result);
    return is_done;
}

#define RULE(index) .number = &keep[index], .most = 1000 * 1000

static const struct command_option options[] = {
    { "keep-last", "N", "keep the newest N", RULE(0) },
    { "keep-hourly", "N", "keep the newest of each of the last N hours that have one", RULE(1) },
    { "keep-daily", "N", "the same for days", RULE(2) },
    { "keep-weekly", "N", "the same for weeks", RULE(3) },
    { "keep-monthly", "N", "the same for months", RULE(4) },
    { "keep-yearly", "N", "the same for years", RULE(5) },
    DELETE_OPTIONS(request),
    { 0 },
};

const struct command prune_command = {
    .name = "prune",
    .summary = "delete the checkpoints that no rule keeps",
    .operands = "DOMAIN[@PATTERN]|URL[/DOMAIN@PATTERN]",
    .min_operands = 1,
    .max_operands = 1,
    .description =
        "Deletes the checkpoints that none of the rules keeps; with PATTERN, only among those\n"
        "whose names match it. Without a rule it deletes none, and only frees unused space.",
    .examples = "  halite prune db --keep-last 3 --keep-daily 7\n",
    .options = options,
    .is_job = true,
    .run = run,
};
