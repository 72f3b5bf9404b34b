/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite delete and halite prune */
#include "halite/ops/catalogue/delete.h"

#include "halite/cli/command.h"
#include "halite/text/sizes.h"

static struct delete_request request;
static uint32_t keep[HALITE_RETENTION_RULES];

static void print_lines(json_object *result)
{
    json_object *names = json_object_object_get(result, "deleted");
    const char *url = json_text(result, "url");

    JSON_FOR_EACH (name, result, "deleted") {
        say("%s %s%c%s.", json_flag(result, "dry_run") ? "Would delete" : "Deleted",
            *url ? url : json_text(result, "domain"), *url ? '/' : '@',
            json_object_get_string(name));
    }
    if (!json_object_array_length(names)) {
        say("No checkpoint is due for deletion under the --keep rules.");
    }
    if (json_count(result, "freed_bytes")) {
        say("Freed %s.", format_size(json_count(result, "freed_bytes")).text);
    }
    JSON_FOR_EACH (note, result, "notes") {
        say("%s", json_object_get_string(note));
    }
}

static bool run_delete(char **operands, struct halite_error *err)
{
    json_object *result = NULL;

    request.uri = common.uri;
    bool is_done = delete_checkpoints(&request, operands, &result, err);

    return command_print(result, print_lines) && is_done;
}

static bool run_prune(char **operands, struct halite_error *err)
{
    json_object *result = NULL;

    request.uri = common.uri;
    bool is_done = prune_checkpoints(&request, operands[0], keep, &result, err);

    return command_print(result, print_lines) && is_done;
}

#define DELETE_OPTIONS                                                                             \
    { "dry-run", .help = "only say which checkpoints would be deleted",                            \
      .flag = &request.dry_run },                                                                  \
        KEY_FILE_OPTION(&request.key_file)

static const struct command_option delete_options[] = {
    { "force", .help = "accept a checkpoint that has clones; its files go with the last",
      .flag = &request.force },
    DELETE_OPTIONS,
    { 0 },
};

const struct command delete_command = {
    .summary = "delete checkpoints, and keep all others exact",
    .operands = "[URL/]DOMAIN@NAME...",
    .description =
        "Deletes any checkpoint, with the domain running or shut off. What other checkpoints\n"
        "and the guest need of its memory and disks is merged into theirs.",
    .examples = "  halite delete db@before-upgrade\n",
    .options = delete_options,
    .is_job = true,
    .run = run_delete,
};

static const struct command_option prune_options[] = {
    KEEP_OPTIONS("keep", keep, "keep"),
    { "release-hold", "HOLD", "end a hold whose host is gone, or has the disk",
      .texts = &request.released_holds },
    DELETE_OPTIONS,
    { 0 },
};

static const char *find_prune_misuse(char **operands)
{
    return request.released_holds && !strchr(operands[0], '/')
               ? "--release-hold is only for a directory or a URL"
               : NULL;
}

const struct command prune_command = {
    .summary = "delete the checkpoints that no rule keeps",
    .operands = "DOMAIN[@PATTERN]|URL[/DOMAIN@PATTERN]",
    .description =
        "Deletes the checkpoints that none of the rules keeps; with PATTERN, only among those\n"
        "whose names match it. Without a rule it deletes none, and only frees unused space.",
    .examples = "  halite prune db --keep-last 3 --keep-daily 7\n",
    .options = prune_options,
    .find_misuse = find_prune_misuse,
    .is_job = true,
    .run = run_prune,
};
