/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite enable and halite disable */
#include "halite/ops/domain/enable.h"

#include "halite/cli/command.h"

static struct enable_request request;

static bool print_result(const struct enable_result *result)
{
    g_autoptr(json_object) domain = result->domain;
    const char *name = json_text(domain, "domain");
    bool is_enabled = json_flag(domain, "enabled");

    if (common.json) {
        json_print(domain);
        return true;
    }
    if (!result->has_changed) {
        say("Halite was not enabled for '%s'.", name);
        return true;
    }
    say("Halite is %s for '%s'.", is_enabled ? "enabled" : "disabled", name);
    if (result->is_running) {
        say("That takes effect once it has been shut down and started again.");
    } else if (result->has_managed_save) {
        say("It will resume from its managed save as it was, and change at the boot after that.");
    }
    if (is_enabled) {
        say("Earlier saves and checkpoints keep the settings that they were made with.");
        say("A host that it migrates to needs Halite too.");
    }
    return true;
}

static bool enable(char **operands, struct halite_error *err)
{
    struct enable_result result;

    return domain_enable(common.uri, operands[0], &request, &result, err) && print_result(&result);
}

static bool disable(char **operands, struct halite_error *err)
{
    struct enable_result result;

    return domain_disable(common.uri, operands[0], &result, err) && print_result(&result);
}

static const struct command_option options[] = {
    { "codec", "CODEC", "auto (default), lz4, zlib, zstd or none", .text = &request.codec,
      .choices = "auto, lz4, zlib, zstd, none" },
    { "restore", "MODE", "auto (default), lazy or eager", .text = &request.restore,
      .choices = "auto, lazy, eager" },
    { "unpack", "MODE", "auto (default), or on-demand to keep unused memory compressed",
      .text = &request.unpack, .choices = "auto, on-demand" },
    { "emulator", "PATH", "Halite's QEMU (default: the one beside halite)",
      .text = &request.emulator },
    { 0 },
};

const struct command enable_command = {
    .summary = "make a domain save and restore with Halite",
    .operands = "DOMAIN",
    .description =
        "Checks that Halite's QEMU can run the domain, and edits its definition to use it.\n"
        "From the domain's next boot, virsh save and managedsave write Halite images.",
    .examples = "  halite enable web && virsh start web",
    .options = options,
    .run = enable,
};

const struct command disable_command = {
    .summary = "put a domain's definition back as it was",
    .operands = "DOMAIN",
    .description =
        "Undoes 'halite enable', from the domain's next boot. Files that were saved with\n"
        "Halite still restore while it is installed.",
    .examples = "  halite disable web",
    .run = disable,
};
