/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite pull */
#include "halite/ops/transfer/pull.h"
#include "halite/cli/command.h"
#include "halite/ops/history/report.h"
#include "halite/text/sizes.h"

static struct pull_request request;
static json_object *checkpoints;

static void print_result(const struct pull_result *result)
{
    const struct history *h = result->history;

    if (common.json) {
        json_object *entry = report_start(h);

        report_checkpoint(entry, h->catalogue, h->checkpoint);
        json_add_flag(entry, "is_new", result->is_new);
        json_add_number(entry, "fetched_bytes", result->fetched_bytes);
        json_add_texts(entry, "notes", result->notes);
        json_object_array_add(checkpoints, entry);
    } else if (result->is_new) {
        say("Pulled %s@%s: %s fetched.", h->catalogue->domain, h->checkpoint->name,
            format_size(result->fetched_bytes).text);
        say_each(result->notes);
    } else {
        say("%s@%s is here already.", h->catalogue->domain, h->checkpoint->name);
    }
}

static bool run(char **operands, struct halite_error *err)
{
    g_autoptr(json_object) root = json_object_new_object();

    checkpoints = json_add_array(root, "checkpoints");
    request.uri = common.uri;
    request.url = operands[0];
    request.only = operands[1];
    request.pulled = print_result;
    bool is_pulled = pull_checkpoints(&request, err);

    if (common.json) {
        json_print(root);
    }
    return is_pulled;
}

static const struct command_option options[] = { PULL_OPTIONS(&request.options),
                                                 BWLIMIT_OPTION,
                                                 { 0 } };

const struct command pull_command = {
    .summary = "bring pushed checkpoints into this host's catalogue",
    .operands = "URL [DOMAIN[@NAME]]",
    .description =
        "Fetches what this host lacks of the checkpoints at URL, which is a directory or\n"
        "s3://BUCKET/PATH, or of those named, and gives them this host's paths.\n"
        "'halite restore DOMAIN@NAME' then defines the domain and runs it.",
    .examples = "  halite pull /mnt/backup && halite restore db@before-upgrade\n",
    .options = options,
    .is_job = true,
    .run = run,
};
