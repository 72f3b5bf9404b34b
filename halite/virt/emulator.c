/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * libvirt checks a definition against what an emulator was built with, and remembers the answer. It
 * does not check block drivers or sound systems, nor notice that a module is not installed, until
 * the domain fails to start. So QEMU is asked here, in ways that make it load the module.
 */
#include "halite/virt/emulator.h"

#include <string.h>

#include "halite/job/program.h"
#include "halite/virt/chain.h"
#include "halite/virt/definition.h"
#include "halite/virt/qemu-user.h"

/* Where libvirt's word for something is not QEMU's. */
static const char *const qemu_names[][2] = {
    { "fat", "vvfat" },
    { "iso", "raw" },
    { "vhd", "vpc" },
    { "pulseaudio", "pa" },
};

static const char *qemu_name(const char *name)
{
    for (size_t i = 0; i < G_N_ELEMENTS(qemu_names); i++) {
        if (g_str_equal(qemu_names[i][0], name)) {
            return qemu_names[i][1];
        }
    }
    return name;
}

static char *emulator_beside(const char *program)
{
    if (!program || !strchr(program, '/')) {
        return NULL;
    }
    g_autofree char *directory = g_path_get_dirname(program);
    g_autofree char *path = g_build_filename(directory, HALITE_QEMU, NULL);

    return access(path, X_OK) == 0 ? g_canonicalize_filename(path, NULL) : NULL;
}

char *emulator_find(struct halite_error *err)
{
    g_autofree char *self = g_file_read_link("/proc/self/exe", NULL);
    char *path = emulator_beside(self);

    if (!path && !(path = emulator_beside(program_invocation_name)) &&
        !(path = g_find_program_in_path(HALITE_QEMU))) {
        halite_error_set(err, HALITE_INVALID,
                         "cannot find " HALITE_QEMU "; install it, or name it with --emulator");
    }
    return path;
}

bool emulator_check_is_ours(const char *emulator, struct halite_error *err)
{
    const char *argv[] = { emulator, "-object", "halite,help", NULL };

    if (program_run(argv, NULL, err)) {
        return true;
    }
    if (err->code == HALITE_IO) {
        return halite_fail_advise(err, "check --emulator");
    }
    return halite_fail(err, HALITE_INVALID, "%s has no halite object; use " HALITE_QEMU, emulator);
}

static bool check_machine(virConnect *connection, xmlDoc *doc, const char *emulator,
                          struct halite_error *err)
{
    g_autofree char *type = xml_text(doc, "/domain/@type");
    g_autofree char *arch = xml_text(doc, "/domain/os/type/@arch");
    g_autofree char *machine = xml_text(doc, "/domain/os/type/@machine");
    g_autofree char *any =
        virConnectGetDomainCapabilities(connection, emulator, "x86_64", NULL, type, 0);

    if (!any) {
        return virt_fail(err, "libvirt cannot use %s", emulator);
    }
    if (arch && !g_str_equal(arch, "x86_64") && !g_str_equal(arch, "i686")) {
        return halite_fail(
            err, HALITE_UNSUPPORTED,
            "Halite's QEMU runs only x86 guests; keep this one on the distribution's");
    }
    g_autofree char *exact =
        virConnectGetDomainCapabilities(connection, emulator, "x86_64", machine, type, 0);

    return exact || halite_fail(err, HALITE_UNSUPPORTED,
                                "Halite's QEMU has no machine type '%s'; with 'virsh edit', choose "
                                "one that '" HALITE_QEMU " -machine help' lists",
                                machine);
}

/* QEMU always exits: at the latest, for want of the device. */
static bool complains_of_drive(const char *emulator, const char *drive, const char *words)
{
    const char *argv[] = { emulator,           "-machine",       "none",
                           "-nodefaults",      "-display",       "none",
                           "-only-migratable", "-drive",         drive,
                           "-device",          "no-such-device", NULL };
    struct halite_error complaint;

    return !program_run(argv, NULL, &complaint) && strstr(complaint.message, words);
}

/* Given no image, a driver opens nothing. */
static bool has_block_driver(const char *emulator, const char *name, GHashTable *known)
{
    if (!g_hash_table_add(known, g_strdup(name))) {
        return true;
    }
    if (!g_regex_match_simple("^[\\w-]+$", name, 0, 0)) {
        return false;
    }
    g_autofree char *drive = g_strconcat("if=none,driver=", qemu_name(name), NULL);

    return !complains_of_drive(emulator, drive, "Unknown driver");
}

static bool check_disk(virConnect *connection, xmlNode *disk, const char *emulator,
                       GHashTable *known, struct halite_error *err)
{
    g_autoptr(GPtrArray) chain = disk_element_chain(connection, disk);
    g_autofree char *target = xml_text(disk, "target/@dev");

    for (guint i = 0; i < chain->len; i++) {
        const struct halite_layer *layer = chain->pdata[i];
        const char *part = i ? "a backing image of " : "";

        if (layer->protocol && !has_block_driver(emulator, layer->protocol, known)) {
            return halite_fail(err, HALITE_UNSUPPORTED,
                               "Halite's QEMU has no driver for %s, which %sdisk %s needs; install "
                               "halite-block-extra, or attach it to the host as a block device",
                               layer->protocol, part, target);
        }
        if (layer->format && !has_block_driver(emulator, layer->format, known)) {
            return halite_fail(err, HALITE_UNSUPPORTED,
                               "Halite's QEMU cannot read %s, the format of %sdisk %s; use "
                               "'qemu-img convert -O qcow2'",
                               layer->format, part, target);
        }
        if (layer->is_unread) {
            progress_note("cannot read %s, so its backing images go unchecked; use sudo",
                          layer->path);
        }
    }
    return true;
}

static bool check_disks(virConnect *connection, xmlDoc *doc, const char *emulator,
                        struct halite_error *err)
{
    g_autoptr(GHashTable) known = string_set_new();

    XML_FOR_EACH (element, doc, DISKS_WITH_SOURCE) {
        if (!check_disk(connection, element, emulator, known, err)) {
            return false;
        }
    }
    return true;
}

/* Each name that `xpath` finds must be a line of what QEMU prints for "OPTION help". */
static bool check_back_ends(xmlDoc *doc, const char *xpath, const char *emulator,
                            const char *option, const char *what, struct halite_error *err)
{
    g_autoptr(GPtrArray) nodes = xml_find_all(doc, xpath);
    const char *argv[] = { emulator, option, "help", NULL };
    g_autofree char *list = NULL;

    if (nodes->len && !program_run(argv, &list, err)) {
        return false;
    }
    FOR_EACH (xmlNode, node, nodes) {
        g_autofree char *name = xml_text(node, ".");
        g_autofree char *line = g_strdup_printf("\n%s\n", qemu_name(name));

        if (!strstr(list, line)) {
            return halite_fail(err, HALITE_UNSUPPORTED,
                               "Halite's QEMU lacks the %s '%s'; install halite-gui, or choose one "
                               "that '" HALITE_QEMU " %s help' lists",
                               what, name, option);
        }
    }
    return true;
}

static bool check_devices(virConnect *connection, xmlDoc *doc, const char *emulator,
                          struct halite_error *err)
{
    g_autofree char *line = emulator_command_line(connection, doc, err), *list = NULL;
    g_autoptr(GRegex) regex =
        g_regex_new(" -device '\\{\"driver\":(\"[^\"]+\")", G_REGEX_RAW, 0, NULL);
    g_autoptr(GMatchInfo) match = NULL;
    const char *argv[] = { emulator, "-device", "help", NULL };

    if (!line || !program_run(argv, &list, err)) {
        return !line;
    }
    for (g_regex_match(regex, line, 0, &match); g_match_info_matches(match);
         g_match_info_next(match, NULL)) {
        g_autofree char *quoted = g_match_info_fetch(match, 1);

        if (!strstr(list, quoted)) {
            return halite_fail(err, HALITE_UNSUPPORTED,
                               "Halite's QEMU lacks the device %s; install Halite again, with its "
                               "modules, or change the device with 'virsh edit'",
                               quoted);
        }
    }
    return true;
}

bool emulator_check_runs(virConnect *connection, xmlDoc *doc, struct halite_error *err)
{
    g_autofree char *emulator = xml_text(doc, "/domain/devices/emulator");

    /* libvirt probes an emulator with CAP_DAC_OVERRIDE, so it learns this only at the start. */
    if (emulator && !qemu_user_check_reach(qemu_user_of(connection, doc), emulator, err)) {
        return halite_fail_advise(err, "install Halite with scripts/install, or as a package");
    }
    if (!check_machine(connection, doc, emulator, err)) {
        return false;
    }
    return !emulator || !virt_is_local(connection) ||
           (check_disks(connection, doc, emulator, err) &&
            check_back_ends(doc, "/domain/devices/audio/@type[. != 'none' and . != 'file']",
                            emulator, "-audiodev", "sound system", err) &&
            check_back_ends(
                doc, "/domain/devices/graphics/@type[. != 'vnc' and . != 'spice' and . != 'rdp']",
                emulator, "-display", "display", err) &&
            check_devices(connection, doc, emulator, err));
}

/* With -only-migratable, QEMU refuses to open what would block a save. */
static bool blocks_saves(const char *emulator, const struct halite_layer *layer)
{
    if (!layer->path || layer->path[0] != '/' || !layer->format ||
        g_str_equal(layer->format, "raw") || g_str_equal(layer->format, "qcow2")) {
        return false;
    }
    g_autoptr(GString) path = g_string_new(layer->path);

    g_string_replace(path, ",", ",,", 0);
    g_autofree char *drive =
        g_strdup_printf("if=none,readonly=on,force-share=on,backing=,driver=%s,file=%s",
                        qemu_name(layer->format), path->str);

    return complains_of_drive(emulator, drive, "only-migratable");
}

bool emulator_check_saves(virConnect *connection, xmlDoc *doc, struct halite_error *err)
{
    g_autofree char *emulator =
        virt_is_local(connection) ? xml_text(doc, "/domain/devices/emulator") : NULL;

    XML_FOR_EACH (disk, emulator ? doc : NULL, DISKS_WITH_SOURCE) {
        g_autoptr(GPtrArray) chain = disk_element_chain(connection, disk);

        FOR_EACH (const struct halite_layer, layer, chain) {
            if (blocks_saves(emulator, layer)) {
                return halite_fail(err, HALITE_UNSUPPORTED,
                                   "no QEMU can save a domain while it has the %s image %s open; "
                                   "use 'qemu-img convert -O qcow2'",
                                   layer->format, layer->path);
            }
        }
    }
    return true;
}

char *emulator_command_line(virConnect *connection, xmlDoc *doc, struct halite_error *err)
{
    g_autofree char *text = xml_format(doc);
    char *line = virConnectDomainXMLToNative(connection, "qemu-argv", text, 0);

    if (!line) {
        virt_error_set(err, "Halite's QEMU cannot run this domain");
    }
    return line;
}
