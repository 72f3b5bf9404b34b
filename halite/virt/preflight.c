/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/preflight.h"

#include <errno.h>
#include <net/if.h>
#include <string.h>

#include "halite/disk/layer-file.h"
#include "halite/virt/chain.h"
#include "halite/virt/emulator.h"
#include "halite/virt/firmware.h"
#include "halite/virt/qemu-user.h"

#define PUT_BACK "put it back"
#define EDIT "correct the file with 'virsh save-image-edit'"
/* At a restore, libvirt drops what is missing if it has one of these policies. */
#define REQUIRED "[not(source/@startupPolicy = 'optional' or source/@startupPolicy = 'requisite')]"
#define CHARACTER_DEVICES                                                                          \
    "/domain/devices/*[self::serial or self::parallel or self::console or self::channel]"

G_DEFINE_AUTOPTR_CLEANUP_FUNC(virNetwork, virNetworkFree)
G_DEFINE_AUTOPTR_CLEANUP_FUNC(virNWFilter, virNWFilterFree)
G_DEFINE_AUTOPTR_CLEANUP_FUNC(virSecret, virSecretFree)

struct host {
    virConnect *connection;
    struct qemu_user user;
    const char *subject;
    const char *remedy; /* For a file that is missing. */
};

/* A path that we may not look at is left to libvirt, which may. */
static bool check_exists(const struct host *host, const char *path, struct halite_error *err)
{
    return path[0] != '/' || access(path, F_OK) == 0 || errno == EACCES ||
           halite_fail(err, HALITE_IO, "%s: %s; %s", path, g_strerror(errno), host->remedy);
}

static bool check_directory_of(const struct host *host, const char *path, struct halite_error *err)
{
    g_autofree char *directory = g_path_get_dirname(path);

    return check_exists(host, directory, err);
}

/* libvirt gives QEMU the file, but not the directories above it. */
static bool check_file(const struct host *host, const char *path, struct halite_error *err)
{
    g_autofree char *directory = g_path_get_dirname(path);

    if (!check_exists(host, path, err)) {
        return false;
    }
    if (path[0] == '/' && !qemu_user_check_reach(host->user, directory, err)) {
        return halite_fail_advise(err, "open it with 'chmod o+x'");
    }
    return true;
}

/* QEMU's options are KEY=VALUE, parted by commas. A comma that is text is doubled. */
static bool check_file_option(const struct host *host, const char *options,
                              struct halite_error *err)
{
    g_autoptr(GRegex) regex =
        g_regex_new("^(?:(?:[^,]|,,)*+,)*?file=((?:[^,]|,,)*)", G_REGEX_RAW, 0, NULL);
    g_autoptr(GMatchInfo) match = NULL;

    if (!g_regex_match(regex, options, 0, &match)) {
        return true;
    }
    g_autofree char *value = g_match_info_fetch(match, 1);
    g_autoptr(GString) path = g_string_new(value);

    g_string_replace(path, ",,", ",", 0);
    return check_file(host, path->str, err);
}

static bool check_network(const struct host *host, const char *name, struct halite_error *err)
{
    g_autoptr(virNetwork) network = virNetworkLookupByName(host->connection, name);

    if (!network) {
        return halite_fail(err, HALITE_INVALID, "there is no '%s'; define it, or " EDIT, name);
    }
    return virNetworkIsActive(network) == 1 ||
           halite_fail(err, HALITE_INVALID, "'%s' is not active; use 'virsh net-start'", name);
}

static bool check_link(G_GNUC_UNUSED const struct host *host, const char *name,
                       struct halite_error *err)
{
    return if_nametoindex(name) ||
           halite_fail(err, HALITE_INVALID, "the host has no '%s'; make it, or " EDIT, name);
}

static bool check_filter(const struct host *host, const char *name, struct halite_error *err)
{
    g_autoptr(virNWFilter) filter = virNWFilterLookupByName(host->connection, name);

    return filter ||
           halite_fail(err, HALITE_INVALID, "there is no '%s'; define it, or " EDIT, name);
}

static bool check_secret(const struct host *host, const char *uuid, struct halite_error *err)
{
    g_autoptr(virSecret) secret = virSecretLookupByUUIDString(host->connection, uuid);

    return secret || halite_fail(err, HALITE_INVALID, "there is no %s; define it, or " EDIT, uuid);
}

#define ARGUMENT_AFTER(options)                                                                    \
    "/domain/qemu:commandline/qemu:arg[contains(' " options " ', concat(' ', "                     \
    "translate(preceding-sibling::qemu:arg[1]/@value, '-', ''), ' '))]/@value"

/* First what QEMU reads as it starts, and nobody could make again; then the rest. */
static const struct need {
    const char *what;
    const char *xpath;
    bool (*check)(const struct host *host, const char *value, struct halite_error *err);
} files[] = {
    { "a file to boot from",
      "/domain/os/*[self::kernel or self::initrd or self::dtb or self::shim or "
      "self::loader][text()]"
      " | /domain/os/acpi/table | /domain/sysinfo/entry/@file | /domain/devices/*/rom/@file",
      check_file },
    { "a file that QEMU's command line names", ARGUMENT_AFTER("bios cdrom dtb initrd kernel"),
      check_file },
    { "a file that QEMU's command line names", ARGUMENT_AFTER("acpitable drive fw_cfg smbios"),
      check_file_option },
    { 0 },
};
static const struct need needs[] = {
    { "its emulator", "/domain/devices/emulator", check_exists },
    { "a shared directory", "/domain/devices/filesystem[@type = 'mount']/source/@dir",
      check_exists },
    { "a program",
      "/domain/devices/filesystem/binary/@path | /domain/devices/interface/script/@path",
      check_exists },
    { "a place for its UEFI variables", VARIABLES_FILE, check_directory_of },
    { "a device of the host",
      CHARACTER_DEVICES
      "[@type = 'dev']/source/@path"
      " | /domain/devices/rng/backend[@model = 'random'][text()]"
      " | /domain/devices/input/source/@evdev | /domain/devices/input/source/@dev"
      " | /domain/devices/tpm/backend/device/@path | /domain/os/nvram/source/@dev",
      check_exists },
    { "a socket",
      CHARACTER_DEVICES "[@type = 'unix']/source[@mode = 'connect'][not(reconnect)]/@path",
      check_exists },
    /* libvirt makes the directories of the sockets that it names itself. */
    { "a directory",
      CHARACTER_DEVICES
      "[@type = 'file']/source/@path | " CHARACTER_DEVICES "/log/@file | " CHARACTER_DEVICES
      "[@type = 'unix'][not(target/@type = 'virtio')]/source[@mode = 'bind']/@path",
      check_directory_of },
    { "a network", "/domain/devices/interface[@type = 'network']/source/@network", check_network },
    { "a network interface",
      "/domain/devices/interface[@type = 'bridge']/source/@bridge"
      " | /domain/devices/interface[@type = 'direct']/source/@dev",
      check_link },
    { "a network filter", "/domain/devices/interface/filterref/@filter", check_filter },
    { "a secret", "/domain/devices//secret/@uuid | /domain/devices/tpm//encryption/@secret",
      check_secret },
    { 0 },
};

/* `need` is a list that ends with zeros. */
static bool check_needs(const struct host *host, xmlDoc *doc, const struct need *need,
                        struct halite_error *err)
{
    for (; need->what; need++) {
        XML_FOR_EACH (node, doc, need->xpath) {
            g_autofree char *value = xml_text(node, ".");

            if (!need->check(host, value, err)) {
                return halite_fail_prefix(err, "%s needs %s", host->subject, need->what);
            }
        }
    }
    return true;
}

static bool check_disk(const struct host *host, xmlNode *disk, struct halite_error *err)
{
    g_autoptr(GPtrArray) chain = disk_element_chain(host->connection, disk);
    g_autofree char *volume = xml_text(disk, "source/@volume");

    for (guint i = 0; i < chain->len; i++) {
        const struct halite_layer *layer = chain->pdata[i];
        g_autofree char *data_file = halite_layer_data_file(layer->path, layer->format);

        if ((layer->path && !check_file(host, layer->path, err)) ||
            (data_file && !check_file(host, data_file, err))) {
            return false;
        }
        if (i == 0 && volume && !layer->path && host->connection) {
            return halite_fail(err, HALITE_IO,
                               "libvirt cannot find the volume %s; start its pool, or %s", volume,
                               host->remedy);
        }
    }
    return true;
}

static bool check_disks(const struct host *host, xmlDoc *doc, const char *xpath,
                        struct halite_error *err)
{
    XML_FOR_EACH (element, doc, xpath) {
        g_autofree char *target = xml_text(element, "target/@dev");

        if (!check_disk(host, element, err)) {
            return halite_fail_prefix(err, "%s's disk %s", host->subject, target);
        }
    }
    return true;
}

bool preflight_check_boot_files(xmlDoc *doc, const char *subject, struct halite_error *err)
{
    struct host host = { .subject = subject, .remedy = PUT_BACK };

    return check_needs(&host, doc, files, err);
}

bool preflight_check_read_only(virConnect *connection, xmlDoc *doc, const char *subject,
                               struct halite_error *err)
{
    struct host host = { .connection = connection, .subject = subject, .remedy = PUT_BACK };

    return check_disks(&host, doc, DISKS_WITH_SOURCE REQUIRED "[readonly]", err) &&
           preflight_check_boot_files(doc, subject, err);
}

/* libvirt restores a file only under the name and the UUID that are in it. */
static bool check_name(virConnect *connection, const struct save_file *file,
                       struct halite_error *err)
{
    g_autoptr(virDomain) same = virt_find(connection, file->uuid, NULL);

    if (same && strcmp(virDomainGetName(same), file->name) != 0) {
        return halite_fail(err, HALITE_INVALID,
                           "the checkpoint is of '%s', which has been renamed to '%s'; shut it "
                           "down, and give it its old name with 'virsh domrename'",
                           file->name, virDomainGetName(same));
    }
    return same || !virt_name_is_taken(connection, file->name) ||
           halite_fail(err, HALITE_INVALID,
                       "the checkpoint is of another domain that was called '%s'; "
                       "rename the present one with 'virsh domrename'",
                       file->name);
}

bool preflight_check_file(virConnect *connection, const struct save_file *file,
                          struct halite_error *err)
{
    return check_name(connection, file, err) && chain_check_all_depths(connection, file->doc, err);
}

bool preflight_check_replacement(virDomain *running, const struct save_file *file,
                                 struct halite_error *err)
{
    virConnect *connection = virDomainGetConnect(running);
    struct host host = { connection, qemu_user_of(connection, file->doc), "the checkpoint",
                         PUT_BACK ", or " EDIT };
    g_autoptr(xmlDoc) now = xml_of_domain(running, VIR_DOMAIN_XML_MIGRATABLE, err);

    if (!now || !check_disks(&host, file->doc, DISKS_WITH_SOURCE REQUIRED, err) ||
        !check_needs(&host, file->doc, files, err) || !check_needs(&host, file->doc, needs, err) ||
        !emulator_check_runs(connection, file->doc, err)) {
        return false;
    }
    g_autofree char *present = emulator_command_line(connection, now, err);
    g_autofree char *wanted = present ? emulator_command_line(connection, file->doc, err) : NULL;

    return !present || wanted;
}
