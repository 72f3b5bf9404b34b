/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite recover */
#include "halite/cli/command.h"
#include "halite/ops/transfer/remote-memory.h"

static struct recover_request request;

static bool run(char **operands, struct halite_error *err)
{
    request.uri = common.uri;
    request.domain = operands[0];
    request.copy = operands[1];
    pid_t pid = recover_restore(&request, err);

    if (pid && common.json) {
        g_autoptr(json_object) result = json_pair("pid", json_object_new_int(pid));

        json_add_text(result, "file", request.copy);
        json_print(result);
    } else if (pid) {
        say("The guest has all its memory, and needs neither image any more.");
    }
    return pid;
}

static const struct command_option options[] = {
    { "pid", .help = "DOMAIN is the process id of a QEMU, and libvirt is not used",
      .flag = &request.is_pid },
    KEY_FILE_OPTION(&request.key_file),
    { 0 },
};

const struct command recover_command = {
    .summary = "finish a restore from another copy of its image",
    .operands = "DOMAIN FILE|URL",
    .description =
        "For a guest whose image can no longer be read: checks FILE, a copy of that image, and\n"
        "gives the guest the rest of its memory from it. The guest goes on where it was.",
    .examples = "  halite recover web /backup/web.sav\n",
    .options = options,
    .run = run,
};
