/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite export-disk */
#include "halite/ops/transfer/export-disk.h"
#include "halite/cli/command.h"
#include "halite/text/sizes.h"

static struct export_request request;

static void print_exported(json_object *result)
{
    struct size_text size = format_size(json_count(result, "capacity_bytes"));

    if (request.file) {
        say("Wrote disk %s, of %s, to %s.", request.target, size.text, request.file);
    } else {
        say("Serving disk %s, of %s, read-only at %s until interrupted.", request.target, size.text,
            json_text(result, "uri"));
    }
}

static void announce(json_object *result)
{
    command_print(json_object_get(result), print_exported);
    fflush(stdout);
}

static bool run(char **operands, struct halite_error *err)
{
    request.uri = common.uri;
    request.checkpoint = operands[0];
    request.target = operands[1];
    request.file = operands[2];
    request.ready = announce;
    return export_disk(&request, err);
}

static const char *find_misuse(char **operands)
{
    return !operands[2] == !request.socket ? "give either a FILE or --socket" : NULL;
}

static const struct command_option options[] = {
    { "socket", "PATH", "serve it read-only over NBD, in place of FILE", .text = &request.socket },
    { "force", .help = "replace FILE if it exists", .flag = &request.force },
    KEY_FILE_OPTION(&request.key_file),
    { 0 },
};

const struct command export_disk_command = {
    .summary = "write a checkpoint's disk to a file, or serve it over NBD",
    .operands = "[URL/]DOMAIN@NAME|CHECKPOINT-FILE TARGET [FILE]",
    .description =
        "Writes the disk TARGET, such as vda, to a sparse raw FILE. With --socket, serves it\n"
        "instead until it is interrupted, and fetches from URL only what clients read.\n"
        "No domain is touched, and this host mounts nothing.",
    .examples = "  halite export-disk db@monday vda monday.raw\n"
                "  halite export-disk s3://fleet/guests/db@monday vda --socket /tmp/db.sock &\n"
                "  guestfish --ro --format=raw -a 'nbd://?socket=/tmp/db.sock' -i download FILE .",
    .options = options,
    .is_job = true,
    .find_misuse = find_misuse,
    .run = run,
};
