/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite recover: finishes a lazy restore from another copy of its image. */
#include "halite/cli/commands.h"
#include "halite/cli/options.h"
#include "halite/ops/transfer/fetch.h"
#include "halite/ops/transfer/location.h"
#include "halite/virt/restore-socket.h"

static pid_t find_qemu(const struct domain_request *request, struct halite_error *err)
{
    const char *name = request->operands[0];
    guint64 pid = 0;

    if (!request->pid) {
        g_autoptr(virDomain) domain = virt_open_domain(request->uri, name, err);

        return domain ? virt_qemu_pid(domain, err) : 0;
    }
    if (!g_ascii_string_to_unsigned(name, 10, 1, INT_MAX, &pid, NULL)) {
        halite_error_set(err, HALITE_INVALID, "with --pid, give QEMU's process id, not '%s'", name);
    }
    return (pid_t)pid;
}

static bool recover(const struct domain_request *request, struct halite_error *err)
{
    pid_t pid = find_qemu(request, err);
    const char *copy = request->operands[1];

    if (!pid || !(location_is_named(copy) ? fetch_memory(request, copy, pid, err)
                                          : restore_socket_recover(pid, copy, err))) {
        return false;
    }
    if (request->json) {
        g_autoptr(json_object) result = json_pair("pid", json_object_new_int(pid));

        json_add_text(result, "file", copy);
        json_print(result);
        return true;
    }
    say("The guest has all its memory, and needs neither image any more.");
    return true;
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = { OPTION_PID | OPTION_KEY_FILE, "DOMAIN FILE", 2, 2,
                                                 .run = recover };

    return run_domain_command(command, &syntax, argc, argv);
}

const struct command recover_command = {
    .name = "recover",
    .summary = "finish a restore from another copy of its image",
    .help =
        "Usage: halite recover [OPTIONS] DOMAIN FILE|URL\n\n"
        "For a guest whose image can no longer be read: checks FILE, a copy of that image, and\n"
        "gives the guest the rest of its memory from it. The guest goes on where it was.\n\n"
        "  --pid                  DOMAIN is the process id of a QEMU, and libvirt is not "
        "used\n" HELP_KEY_FILE HELP_JSON HELP_CONNECT "\nExample:\n"
        "  halite recover web /backup/web.sav\n",
    .old_run = run,
};
