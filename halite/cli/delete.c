/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite delete */
#include "halite/cli/delete.h"

#include "halite/cli/command.h"
#include "halite/text/sizes.h"

static struct delete_request request;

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
        say("No checkpoint needs to be deleted.");
    }
    if (json_count(result, "freed_bytes")) {
        say("Freed %s.", format_size(json_count(result, "freed_bytes")).text);
    }
    JSON_FOR_EACH (note, result, "notes") {
        say("%s", json_object_get_string(note));
    }
}

void print_deleted(json_object *result)
{
    if (result) {
        (common.json ? json_print : print_lines)(result);
    }
}

static bool run(char **operands, struct halite_error *err)
{
    g_autoptr(json_object) result = NULL;

    request.uri = common.uri;
    bool is_done = delete_checkpoints(&request, operands, &result, err);

    print_deleted(result);
    return is_done;
}

static const struct command_option options[] = { DELETE_OPTIONS(request), { 0 } };

const struct command delete_command = {
    .name = "delete",
    .summary = "delete checkpoints, and keep all others exact",
    .operands = "[URL/]DOMAIN@NAME...",
    .min_operands = 1,
    .max_operands = ANY_NUMBER,
    .description =
        "Deletes any checkpoint, with the domain running or shut off. What other checkpoints\n"
        "and the guest need of its memory and disks is merged into theirs.",
    .examples = "  halite delete db@before-upgrade\n",
    .options = options,
    .is_job = true,
    .run = run,
};
