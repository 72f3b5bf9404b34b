/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite push */
#include "halite/ops/transfer/push.h"
#include "halite/cli/command.h"
#include "halite/text/sizes.h"

static struct push_request request;

static bool run(char **operands, struct halite_error *err)
{
    request.uri = common.uri;
    request.checkpoint = operands[0];
    request.url = operands[1];
    AUTO(push_result) *result = push_checkpoint(&request, err);

    if (result && common.json) {
        g_autoptr(json_object) root = json_object_new_object();

        json_add_text(root, "domain", result->domain);
        json_add_text(root, "uuid", result->uuid);
        json_add_text(root, "name", result->name);
        json_add_text(root, "url", result->url);
        json_add_number(root, "sent_bytes", result->sent_bytes);
        json_print(root);
    } else if (result) {
        say("Pushed %s@%s to %s: %s sent.", result->domain, result->name, result->url,
            format_size(result->sent_bytes).text);
    }
    return result;
}

static const struct command_option options[] = {
    { "name", "NAME", "what to call a FILE (default: its own name)", .text = &request.name },
    { "force", .help = "replace a checkpoint of that name, and send all data again",
      .flag = &request.force },
    { "key-file", "FILE", "encrypt with this key, from 'openssl rand -hex 32'",
      .text = &request.key_file },
    { 0 },
};

const struct command push_command = {
    .name = "push",
    .summary = "copy a checkpoint, with its disks, to a directory or to S3",
    .operands = "DOMAIN@NAME|FILE URL",
    .min_operands = 2,
    .max_operands = 2,
    .description =
        "Copies a checkpoint with its disks, UEFI variables, TPM state and definition to URL,\n"
        "which is a directory or s3://BUCKET/PATH. It sends only what is missing there, and\n"
        "the checkpoint appears whole or not at all. 'halite pull' fetches it on any host.\n"
        "For S3, the AWS_* variables and profiles apply, as for the AWS CLI.",
    .examples = "  halite push db@before-upgrade /mnt/backup\n"
                "  halite push --key-file fleet.key db@before-upgrade s3://fleet/parked\n",
    .options = options,
    .is_job = true,
    .run = run,
};
