/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite push */
#include "halite/cli/command.h"
#include "halite/ops/transfer/push-domain.h"
#include "halite/text/sizes.h"

static struct push_request request;
static bool is_complete;

static void print_pushed(json_object *result)
{
    say("Pushed %s@%s to %s: %s sent.", json_text(result, "domain"), json_text(result, "name"),
        json_text(result, "url"), format_size(json_count(result, "sent_bytes")).text);
}

static void print_all(json_object *result)
{
    JSON_FOR_EACH (pushed, result, "checkpoints") {
        print_pushed(pushed);
    }
    if (is_complete) {
        say("%s has all checkpoints of '%s'.", json_text(result, "url"),
            json_text(result, "domain"));
    }
}

static bool run(char **operands, struct halite_error *err)
{
    request.uri = common.uri;
    request.checkpoint = operands[0];
    request.url = operands[1];
    if (request.name || !push_names_domain(&request)) {
        return command_print(push_checkpoint(&request, err), print_pushed);
    }
    json_object *result = NULL;

    is_complete = push_domain(&request, NULL, &result, err);
    return command_print(result, print_all) && is_complete;
}

static const struct command_option options[] = {
    { "name", "NAME", "what to call a FILE (default: its own name)", .text = &request.name },
    { "force", .help = "replace a checkpoint of that name, and send all data again",
      .flag = &request.force },
    { "key-file", "FILE", "encrypt with this key, from 'openssl rand -hex 32'",
      .text = &request.key_file },
    BWLIMIT_OPTION,
    { 0 },
};

const struct command push_command = {
    .summary = "copy a checkpoint, with its disks, to a directory or to S3",
    .operands = "DOMAIN[@NAME]|FILE URL",
    .description =
        "Copies a checkpoint with its disks, UEFI variables, TPM state and definition to URL,\n"
        "which is a directory or s3://BUCKET/PATH. It sends only what is missing there, and\n"
        "the checkpoint appears whole or not at all. 'halite pull' fetches it on any host.\n"
        "With DOMAIN alone, it copies all of its checkpoints that URL lacks.\n"
        "For S3, the AWS_* variables and profiles apply, as for the AWS CLI.",
    .examples = "  halite push db@before-upgrade /mnt/backup\n"
                "  halite push --key-file fleet.key --bwlimit 10M db s3://fleet/parked\n",
    .options = options,
    .is_job = true,
    .run = run,
};
