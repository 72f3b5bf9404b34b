/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite restore */
#include "halite/cli/commands.h"
#include "halite/cli/domain/clock.h"
#include "halite/cli/domain/options.h"
#include "halite/cli/domain/revert.h"

static void set_clock(virConnect *connection, const struct save_file *file)
{
    g_autoptr(virDomain) domain = save_file_domain(file, connection);
    struct halite_error err;

    fflush(stdout);
    if (domain && clock_set(domain, &err)) {
        say("Its clock has been set.");
    } else if (domain) {
        say_note("the guest's clock is behind: %s; 'virsh domtime --now' sets it", err.message);
    }
}

static bool restore(const struct domain_request *request, struct halite_error *err)
{
    AUTO(save_file) *file = save_file_open(request->operands[0], err);
    g_autoptr(virConnect) connection = file ? virt_connect(request->uri, err) : NULL;

    if (!connection || !virt_require_local(connection, err)) {
        return false;
    }
    struct revert_request wanted = {
        .connection = connection,
        .file = file,
        .overlay_dir = request->overlay_dir,
        .state = (request->paused ? VIR_DOMAIN_SAVE_PAUSED : 0) |
                 (request->running ? VIR_DOMAIN_SAVE_RUNNING : 0),
        .may_replace = request->force,
        .skips_verify = request->no_verify,
        .trusts_disks = request->trust_disks,
    };
    g_autoptr(GPtrArray) news = revert(&wanted, err);

    if (!news) {
        return false;
    }
    say("Restored '%s' from %s.", file->name, file->path);
    for (guint i = 0; i < news->len; i++) {
        say("%s", (const char *)news->pdata[i]);
    }
    if (!request->keep_clock && clock_has_agent(file->doc)) {
        set_clock(connection, file);
    }
    return true;
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = { OPTION_FORCE | OPTION_PAUSED | OPTION_RUNNING |
                                                     OPTION_OVERLAY_DIR | OPTION_TRUST_DISKS |
                                                     OPTION_NO_VERIFY | OPTION_KEEP_CLOCK,
                                                 "FILE",
                                                 1,
                                                 1,
                                                 .guarded = true,
                                                 .run = restore };

    return run_domain_command(command, &syntax, argc, argv);
}

const struct command restore_command = {
    .name = "restore",
    .summary = "bring a domain back from a save or a checkpoint",
    .help =
        "Usage: halite restore [OPTIONS] FILE\n\n"
        "Restores a save as virsh restore does. For a checkpoint, it first makes new overlays\n"
        "on the frozen disks, so that memory and disks are both those of the instant.\n"
        "A guest that has an agent has its clock set.\n\n"
        "  --force                power the domain off if it is running, once the checkpoint\n"
        "                         has been checked (checkpoints only)\n"
        "  --no-verify            with --force, do not read the whole image first\n"
        "  --keep-clock           leave the guest's clock as it was saved\n"
        "  --paused, --running    the state to leave it in (default: the one it had)\n"
        "  --overlay-dir DIR      where overlays go (default: where the checkpoint's went)\n"
        "  --trust-disks          accept frozen disks whose size or time has changed\n" HELP_CONNECT
        "\nExample:\n"
        "  halite restore --force before-upgrade.sav\n",
    .run = run,
};
