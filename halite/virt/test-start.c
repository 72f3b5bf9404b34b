/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/test-start.h"

#include <libvirt/virterror.h>

#include "halite/virt/disks.h"

#define DEVICES "/domain/devices/"
#define ARGUMENTS "/domain/qemu:commandline/qemu:arg"
#define CHARDEVS                                                                                   \
    DEVICES "*[self::serial or self::parallel or self::console or self::channel or "               \
            "self::redirdev or self::smartcard]"                                                   \
            "[@type = 'file' or @type = 'unix' or @type = 'tcp' or @type = 'udp' or "              \
            "@type = 'pipe' or @type = 'dev']"

/* What only one QEMU can have at a time, and what the copy would write to or leave behind. */
static const char *const exclusive[] = {
    "/domain/@id | /domain/hwuuid | /domain/sysinfo/system/entry[@name = "
    "'uuid']",
    "/domain/seclabel[@type = 'dynamic'] | /domain/memoryBacking",
    "/domain/os[loader/@type = 'pflash' or nvram or varstore]/*[self::loader or self::nvram or "
    "self::varstore or self::firmware] | /domain/os/@firmware",
    DEVICES "*[self::hostdev or self::lease or self::tpm or self::vsock or self::shmem or "
            "self::filesystem or self::pstore]",
    DEVICES "memory[source/path] | " DEVICES "input[source] | " DEVICES "rng[backend/source]",
    DEVICES "disk[@type = 'vhostuser' or @type = 'vhostvdpa' or @type = 'nvme']",
    DEVICES "interface[@type != 'network' and @type != 'bridge' and @type != 'user']",
    DEVICES "interface[virtualport or vlan or portForward or backend/@type]",
    DEVICES "interface/*[self::mac or self::target] | " DEVICES "interface/source/@portid",
    DEVICES "graphics/listen[@socket] | " DEVICES "graphics/@*[name() = 'socket' or "
            "name() = 'port' or name() = 'tlsPort' or name() = 'websocket' or name() = 'autoport']",
    DEVICES "channel[target/@type = 'guestfwd'] | " DEVICES "*/log",
    CHARDEVS "/source | " CHARDEVS "/protocol | " DEVICES "audio/@path",
};

/* How libvirt and QEMU say that something is taken, or is among the devices that were left out. */
#define ONLY_A_COPY                                                                                \
    "in use|resource busy|Cannot allocate memory|Failed to get .* lock|Failed to lock|"            \
    "cannot lock pid file|host forwarding rule|there is no \\w+ \"|can't find value|does not "     \
    "support FD passing"

/* The running guest goes on writing to the disks that a checkpoint leaves out. */
static void remove_unfrozen_disks(xmlDoc *doc, const GPtrArray *disks)
{
    XML_FOR_EACH (element, doc, WRITABLE_DISKS) {
        g_autofree char *target = xml_text(element, "target/@dev");

        if (!disks_find(disks, target)) {
            xml_remove(element, ".");
        }
    }
}

/* With these, QEMU would empty the running guest's logs, and take the names of its sockets. */
static void silence_arguments(xmlDoc *doc)
{
    static const char *const rules[][3] = {
        /* An option, a pattern for its value, and what that becomes. */
        { "chardev", "^\\w+,(?:.*,)?(id=[^,]+).*", "null,\\1" },
        { "qmp|qmp-pretty|monitor|serial|parallel|debugcon", "^(?!chardev:).+", "null" },
        { "gdb", "^.+", "none" },
        { "D", "^.+", "/dev/null" },
        { "object", "^(filter-dump,(?:.*,)?file=)[^,]*", "\\1/dev/null" },
    };
    g_autoptr(GPtrArray) values = xml_find_all(doc, ARGUMENTS "/@value");

    for (guint i = 1; i < values->len; i++) {
        g_autofree char *option = xml_text(values->pdata[i - 1], ".");
        g_autofree char *value = xml_text(values->pdata[i], ".");

        for (size_t j = 0; j < G_N_ELEMENTS(rules); j++) {
            g_autofree char *options = g_strdup_printf("^--?(%s)$", rules[j][0]);

            if (g_regex_match_simple(options, option, 0, 0)) {
                g_autoptr(GRegex) pattern = g_regex_new(rules[j][1], G_REGEX_DOTALL, 0, NULL);
                g_autofree char *next =
                    g_regex_replace(pattern, value, -1, 0, rules[j][2], 0, NULL);

                xml_set_text(values->pdata[i], next);
            }
        }
    }
}

/* Its name and UUID are the same each time, since libvirt keeps a log and a profile for each. */
static char *describe_copy(xmlDoc *machine, const GPtrArray *disks)
{
    g_autoptr(xmlDoc) doc = xmlCopyDoc(machine, 1);
    g_autofree char *original = xml_text(doc, "/domain/uuid");
    g_autofree char *name = g_strconcat("halite-test-start-", original, NULL);
    g_autofree char *uuid = g_compute_checksum_for_string(G_CHECKSUM_MD5, name, -1);

    xml_set_text(xml_find(doc, "/domain/name"), name);
    xml_set_text(xml_find(doc, "/domain/uuid"), uuid);
    remove_unfrozen_disks(doc, disks);
    for (size_t i = 0; i < G_N_ELEMENTS(exclusive); i++) {
        xml_remove(doc, exclusive[i]);
    }
    silence_arguments(doc);
    xml_set_all(doc, CHARDEVS, "type", "null");
    xml_set_all(doc, DEVICES "audio[@type = 'file']", "type", "none");
    xml_set_all(doc, DEVICES "graphics[@type = 'vnc' or @type = 'spice']", "autoport", "yes");
    /* A boot needs such a medium, and a restore does not. */
    xml_set_all(doc, DEVICES "disk/source[@startupPolicy = 'requisite']", "startupPolicy",
                "optional");
    return xml_format(doc);
}

bool test_start(virConnect *connection, xmlDoc *machine, const GPtrArray *disks,
                struct halite_error *err)
{
    g_autofree char *xml = describe_copy(machine, disks), *name = xml_text(machine, "/domain/name");
    g_autoptr(virDomain) copy =
        virDomainCreateXML(connection, xml, VIR_DOMAIN_START_PAUSED | VIR_DOMAIN_START_AUTODESTROY);

    if (copy) {
        return virDomainDestroy(copy) == 0 ||
               virt_fail(err, "cannot stop the test start of '%s'", name);
    }
    if (g_regex_match_simple(ONLY_A_COPY, virGetLastErrorMessage(), G_REGEX_RAW, 0)) {
        return true;
    }
    virt_error_set(err, "'%s' keeps running, because a test start of the checkpoint failed", name);
    return halite_fail_advise(err, "fix that, or use 'virsh destroy' first to skip the test");
}
