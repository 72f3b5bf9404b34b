/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite enable and halite disable: edit a domain's persistent definition. */
#include <string.h>

#include "halite/cli/commands.h"
#include "halite/cli/options.h"
#include "halite/virt/definition.h"
#include "halite/virt/disks.h"
#include "halite/virt/emulator.h"
#include "halite/virt/suitability.h"

static xmlDoc *read_definition(virDomain *domain, struct halite_error *err)
{
    if (virDomainIsPersistent(domain) == 0) {
        halite_error_set(err, HALITE_INVALID,
                         "'%s' is transient and has no definition to edit; give it one with "
                         "'virsh define'",
                         virDomainGetName(domain));
        return NULL;
    }
    return xml_of_domain(domain, VIR_DOMAIN_XML_INACTIVE, err);
}

static void say_when(virDomain *domain)
{
    if (virDomainIsActive(domain) == 1) {
        say("That takes effect once it has been shut down and started again.");
    } else if (virDomainHasManagedSaveImage(domain, 0) == 1) {
        say("It will resume from its managed save as it was, and change at the boot after that.");
    }
}

static void print_json(virDomain *domain, xmlDoc *doc)
{
    g_autoptr(json_object) result = virt_describe(domain);
    g_autofree char *emulator = xml_text(doc, "/domain/devices/emulator");

    json_add_flag(result, "enabled", definition_has_halite(doc));
    json_add_text(result, "emulator", emulator);
    json_print(result);
}

static char *choose_emulator(virConnect *connection, const char *given, struct halite_error *err)
{
    g_autofree char *path = given ? g_canonicalize_filename(given, NULL) : emulator_find(err);

    if (!path || (virt_is_local(connection) && !emulator_check_is_ours(path, err))) {
        return NULL;
    }
    return g_steal_pointer(&path);
}

static bool has_command_line(virConnect *connection, xmlDoc *doc, struct halite_error *err)
{
    g_autofree char *line = emulator_command_line(connection, doc, err);

    if (!line) {
        halite_error_advise(err, "change it with 'virsh edit'");
    }
    return line;
}

static void say_limits(virConnect *connection, xmlDoc *doc)
{
    struct halite_error err;

    if (!check_savable(connection, doc, &err)) {
        progress_note("saves and checkpoints will fail: %s", err.message);
        return;
    }
    if (!disks_check_freezable(connection, doc, &err)) {
        progress_note("checkpoints will fail: %s", err.message);
    }
    if (!check_lazy(doc, &err)) {
        progress_note("saves and restores will not be lazy: %s", err.message);
    } else if (!check_lazy_saves(doc, &err)) {
        progress_note("checkpoints will not be lazy, though restores will: %s", err.message);
    }
}

static bool enable(const struct domain_request *request, struct halite_error *err)
{
    g_autoptr(virDomain) domain = virt_open_domain(request->uri, request->operands[0], err);
    g_autoptr(xmlDoc) doc = domain ? read_definition(domain, err) : NULL;

    if (!doc) {
        return false;
    }
    virConnect *connection = virDomainGetConnect(domain);
    g_autofree char *emulator = choose_emulator(connection, request->emulator, err);

    if (!emulator) {
        return false;
    }
    bool had_command_line = has_command_line(connection, doc, err);

    definition_add_halite(doc, emulator);
    if (request->codec) {
        definition_set_property(doc, "codec", request->codec);
    }
    if (request->restore) {
        definition_set_property(doc, "restore", request->restore);
    }
    if (!emulator_check_runs(connection, doc, err) ||
        (had_command_line && !has_command_line(connection, doc, err)) ||
        !xml_define(connection, doc, err)) {
        return false;
    }
    if (request->json) {
        print_json(domain, doc);
    } else {
        say("Halite is enabled for '%s'.", virDomainGetName(domain));
        say_when(domain);
        say("A host that it migrates to needs Halite too.");
    }
    say_limits(connection, doc);
    return true;
}

static bool disable(const struct domain_request *request, struct halite_error *err)
{
    g_autoptr(virDomain) domain = virt_open_domain(request->uri, request->operands[0], err);
    g_autoptr(xmlDoc) doc = domain ? read_definition(domain, err) : NULL;

    if (!doc) {
        return false;
    }
    g_autofree char *before = xml_format(doc);

    definition_remove_halite(doc);
    g_autofree char *after = xml_format(doc);
    bool was_enabled = strcmp(before, after) != 0;

    if (was_enabled && !xml_define(virDomainGetConnect(domain), doc, err)) {
        return false;
    }
    if (request->json) {
        print_json(domain, doc);
    } else if (was_enabled) {
        say("Halite is disabled for '%s'.", virDomainGetName(domain));
        say_when(domain);
    } else {
        say("Halite was not enabled for '%s'.", virDomainGetName(domain));
    }
    return true;
}

static int run_enable(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = {
        OPTION_EMULATOR | OPTION_CODEC | OPTION_RESTORE, "DOMAIN", 1, 1, .run = enable,
    };

    return run_domain_command(command, &syntax, argc, argv);
}

static int run_disable(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = { 0, "DOMAIN", 1, 1, .run = disable };

    return run_domain_command(command, &syntax, argc, argv);
}

const struct command enable_command = {
    .name = "enable",
    .summary = "make a domain save and restore with Halite",
    .help = "Usage: halite enable [OPTIONS] DOMAIN\n\n"
            "Checks that Halite's QEMU can run the domain, and edits its definition to use it.\n"
            "From the domain's next boot, virsh save and managedsave write Halite images.\n\n"
            "  --codec CODEC          auto, lz4, zlib, zstd or none (default: auto)\n"
            "  --restore MODE         auto, lazy or eager (default: auto)\n"
            "  --emulator PATH        Halite's QEMU (default: the one beside halite)\n" HELP_JSON
                HELP_CONNECT "\nExample:\n"
            "  halite enable web && virsh start web\n",
    .old_run = run_enable,
};

const struct command disable_command = {
    .name = "disable",
    .summary = "put a domain's definition back as it was",
    .help = "Usage: halite disable [OPTIONS] DOMAIN\n\n"
            "Undoes 'halite enable', from the domain's next boot. Files that were saved with\n"
            "Halite still restore while it is installed.\n\n" HELP_JSON HELP_CONNECT "\nExample:\n"
            "  halite disable web\n",
    .old_run = run_disable,
};
