/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/transfer/relocation.h"

#include <errno.h>
#include <sys/stat.h>

#include "halite/ops/transfer/pulled-media.h"
#include "halite/virt/clone-metadata.h"
#include "halite/virt/definition.h"
#include "halite/virt/emulator.h"
#include "halite/virt/firmware.h"
#include "halite/virt/host-resources.h"
#include "halite/virt/paths.h"

#define CONSOLE_DIRECTORY "consoles"

#define FIRMWARE                                                                                   \
    "/domain/os/loader[text()] | /domain/os/nvram/@template | /domain/os/varstore/@template"
#define KERNELS                                                                                    \
    "/domain/os/*[self::kernel or self::initrd or self::dtb or self::shim][text()]"                \
    " | /domain/os/acpi/table"
#define CONSOLES                                                                                   \
    "/domain/devices/*[self::serial or self::parallel or self::console or self::channel]"
#define EMULATOR "/domain/devices/emulator"
#define NOTE "/domain/metadata/halite:enabled"

/* What libvirt chose when it started the domain, and will choose again. */
#define CHOSEN_BY_LIBVIRT                                                                          \
    "/domain/seclabel[@type = 'dynamic' or @model = 'none'] | " CONSOLES "/@tty | " CONSOLES       \
    "[@type = 'pty']/source | /domain/devices/channel[@type = 'unix'][target/@type = 'virtio']"    \
    "/source[@mode = 'bind'][contains(@path, '/qemu/channel/')]"                                   \
    " | /domain/devices/tpm/backend[@type = 'emulator']/source"                                    \
    " | " CONSOLES "/source/seclabel[@relabel = 'no']"

static bool matches(const char *pattern, const char *text)
{
    return text && g_regex_match_simple(pattern, text, G_REGEX_DOLLAR_ENDONLY, 0);
}

char *medium_name(xmlNode *element)
{
    g_autofree char *pool = xml_text(element, "source/@pool");
    g_autofree char *volume = xml_text(element, "source/@volume");

    return pool && volume ? g_strconcat(pool, "/", volume, NULL)
                          : xml_text(element, "source/@file");
}

/* QEMU's user may read all of these anyway, and libvirt does not give them to it. */
static bool is_packaged(xmlNode *node)
{
    g_autofree char *path = xml_text(node, ".");

    return matches("^/usr/share(/[^/.][^/]*)+$", path) &&
           !xml_find(node, "self::loader[@type = 'pflash'][not(@readonly = 'yes')]");
}

GPtrArray *find_boot_files(xmlDoc *doc)
{
    GPtrArray *nodes = xml_find_all(doc, KERNELS);

    XML_FOR_EACH (file, doc, FIRMWARE) {
        if (!is_packaged(file)) {
            g_ptr_array_add(nodes, file);
        }
    }
    return nodes;
}

/* QEMU's user has to reach what is in it, whatever the umask. */
static bool make_parent(const char *path, struct halite_error *err)
{
    g_autofree char *directory = g_path_get_dirname(path);

    return (mkdir(directory, 0711) == 0 ? chmod(directory, 0711) == 0 : errno == EEXIST) ||
           halite_fail_errno(err, errno, "cannot make %s", directory);
}

static void set_own(xmlNode *node, const char *text)
{
    xml_set_text(node, text);
    host_resource_accept(node);
}

static void set_own_chain(xmlNode *element, const GPtrArray *layers)
{
    xml_remove(element, "source | backingStore | cached");
    disk_element_set_chain(element, layers);
    host_resource_accept(xml_find(element, "source"));
    host_resource_accept(xml_find(element, "backingStore"));
}

static bool place_disks(const struct relocation *r, xmlDoc *doc, struct halite_error *err)
{
    XML_FOR_EACH (element, doc, MEDIA) {
        g_autofree char *name = medium_name(element);
        const struct halite_part *part =
            name ? halite_manifest_find(r->manifest, HALITE_PART_MEDIUM, name) : NULL;
        g_autofree char *path = part ? pulled_media_path(r->history, part) : NULL;
        g_autoptr(GPtrArray) layers = halite_chain_new();

        if (!part) {
            continue;
        }
        if (!make_parent(path, err)) {
            return false;
        }
        halite_chain_add(layers, path, "qcow2");
        set_own_chain(element, layers);
    }
    FOR_EACH (const struct halite_disk, disk, r->disks) {
        xmlNode *element = disk_element(doc, disk->target);

        if (element && !xml_find(element, "readonly")) {
            set_own_chain(element, disk->layers);
        }
    }
    return true;
}

/* Firmware travels as files, and the header of one that is not raw could name a file of this host.
 */
static bool is_raw(xmlNode *node)
{
    return !xml_find(node, "ancestor-or-self::*[parent::os]"
                           "/@*[name() = 'format' or name() = 'templateFormat'][. != 'raw']");
}

static bool place_boot_files(const struct relocation *r, xmlDoc *doc, struct halite_error *err)
{
    g_autoptr(GPtrArray) boot_files = find_boot_files(doc);

    XML_FOR_EACH (node, doc, FIRMWARE) {
        g_autofree char *path = xml_text(node, ".");

        if (is_packaged(node)) {
            set_own(node, path);
        }
    }
    FOR_EACH (xmlNode, node, boot_files) {
        g_autofree char *name = xml_text(node, ".");
        const struct halite_part *part = halite_manifest_find(r->manifest, HALITE_PART_FILE, name);
        g_autofree char *path = part ? pulled_media_path(r->history, part) : NULL;

        /* Other domains may share the file, so this one must not write to it. */
        if (!part || xml_find(node, "self::loader[@type = 'pflash'][not(@readonly = 'yes')]")) {
            continue;
        }
        if (!make_parent(path, err)) {
            return false;
        }
        xml_set_text(node, path);
        if (is_raw(node)) {
            host_resource_accept(node);
        }
    }
    return true;
}

/* A domain that is here already keeps its file. A name could be that of a renamed domain's. */
static char *variables_path(const struct history *h, bool is_varstore)
{
    xmlDoc *local = history_machine(h);
    const char *stem = local ? h->catalogue->domain : h->catalogue->uuid;
    const char *xpath = is_varstore
                            ? VARSTORE_FILE
                            : "/domain/os/nvram[not(*)][text()] | /domain/os/nvram/source/@file";
    char *path = local ? xml_text(local, xpath) : NULL;

    return path ?: (is_varstore ? path_of_varstore : path_of_variables)(h->connection, stem);
}

static void place_varstore(const struct relocation *r, xmlNode *varstore)
{
    g_autofree char *path = variables_path(r->history, true);

    xml_set(varstore, "path", path);
    host_resource_accept(xml_find(varstore, "@path"));
}

static void place_variables(const struct relocation *r, xmlDoc *doc)
{
    xmlNode *os =
        xml_find(doc, "/domain/os[nvram or ((loader/@type = 'pflash' or @firmware = 'efi')"
                      " and not(loader/@stateless = 'yes'))]");
    xmlNode *varstore = xml_find(doc, "/domain/os[not(nvram)]/varstore");

    if (varstore) {
        place_varstore(r, varstore);
    }
    if (!os || varstore) {
        return;
    }
    xmlNode *nvram = xml_find(os, "nvram") ?: xml_add(os, "nvram", NULL);
    xmlNode *template = xml_find(nvram, "@template");
    g_autofree char *path = variables_path(r->history, false);

    xml_remove(nvram, "@type");
    xml_set_text(nvram, path);
    /* Where it names no format, libvirt takes the loader's. */
    if ((!template || host_resource_is_accepted(template)) && is_raw(nvram) &&
        !xml_find(os, "loader/@format[. != 'raw']")) {
        host_resource_accept(nvram);
    }
}

static bool place_console(const struct relocation *r, xmlNode *attribute, struct halite_error *err)
{
    g_autofree char *old = xml_text(attribute, "."), *directory = g_path_get_dirname(old);

    if (r->is_trusted && g_file_test(directory, G_FILE_TEST_IS_DIR)) {
        return true;
    }
    g_autofree char *key = g_strconcat(r->manifest->uuid, old, NULL);
    g_autofree char *hash = g_compute_checksum_for_string(G_CHECKSUM_SHA256, key, -1);
    g_autofree char *path = g_strdup_printf("%s/" CONSOLE_DIRECTORY "/%.24s.%s", r->history->root,
                                            hash, xml_find(attribute, "../@mode") ? "sock" : "log");
    g_autofree char *note =
        g_strdup_printf("The console file %s will be %s on this host.", old, path);

    set_own(attribute, path);
    if (!g_ptr_array_find_with_equal_func(r->notes, note, g_str_equal, NULL)) {
        g_ptr_array_add(r->notes, g_steal_pointer(&note));
    }
    return make_parent(path, err);
}

/* The files and sockets that the host would make for the guest to write to. */
static bool place_consoles(const struct relocation *r, xmlDoc *doc, struct halite_error *err)
{
    XML_FOR_EACH (path, doc,
                  CONSOLES "[@type = 'file']/source/@path | " CONSOLES "/log/@file | " CONSOLES
                           "[@type = 'unix']/source[@mode = 'bind']/@path") {
        if (!place_console(r, path, err)) {
            return false;
        }
    }
    return true;
}

static bool is_stock_emulator(const char *path)
{
    return matches("^/usr/(bin|libexec)/(qemu-system-x86_64|qemu-kvm|kvm)$", path);
}

/* Halite's own arguments, with properties that can name nothing. */
static void accept_object(xmlDoc *doc)
{
    xmlNode *object = xml_find(doc, "/domain/qemu:commandline/qemu:arg[starts-with(@value, "
                                    "'halite,')][preceding-sibling::*[1]/@value = '-object']");
    g_autofree char *value = object ? xml_text(object, "@value") : NULL;

    if (matches("^halite(,(?!qom-type)[a-z0-9-]+=[a-zA-Z0-9.-]+)+$", value)) {
        xmlNode *flag = xml_find(object, "preceding-sibling::*[1]");

        if (xml_find(flag, "self::qemu:arg") && !xml_find(flag, "* | @*[name() != 'value']") &&
            !xml_find(object, "* | @*[name() != 'value']")) {
            host_resource_accept(flag);
            host_resource_accept(object);
        }
    }
}

static bool place_emulator(xmlDoc *doc, struct halite_error *err)
{
    g_autofree char *named = xml_text(doc, EMULATOR);
    g_autofree char *previous = xml_text(doc, NOTE "/@previous-emulator");

    /* `halite disable` would make the domain run what the note names. */
    xml_remove(doc, NOTE);
    if (!definition_has_halite(doc)) {
        if (is_stock_emulator(named) && access(named, X_OK) < 0) {
            xml_remove(doc, EMULATOR);
        } else if (is_stock_emulator(named)) {
            set_own(xml_find(doc, EMULATOR), named);
        }
        return true;
    }
    g_autofree char *ours = emulator_find(err);

    if (!ours) {
        return false;
    }
    xml_remove(doc, EMULATOR);
    definition_add_halite(doc, ours);
    if (is_stock_emulator(previous)) {
        xml_set(xml_find(doc, NOTE), "previous-emulator", previous);
    }
    host_resource_accept(xml_find(doc, EMULATOR));
    accept_object(doc);
    return true;
}

bool relocate(const struct relocation *relocation, xmlDoc *doc, struct halite_error *err)
{
    const struct halite_catalogue *catalogue = relocation->history->catalogue;
    xmlNode *root = xml_find(doc, "/domain[count(name) = 1][count(uuid) = 1]");

    if (!root) {
        return halite_fail(
            err, HALITE_CORRUPT,
            "the checkpoint's domain XML has no name or no UUID; push it again with --force");
    }
    xml_set_text(xml_find(root, "name"), catalogue->domain);
    xml_set_text(xml_find(root, "uuid"), catalogue->uuid);
    xml_remove(doc, CHOSEN_BY_LIBVIRT);
    /* Its next checkpoint would borrow the memory that these name, and a push would send that. */
    xml_remove(doc, CLONE_MARK "/@*[local-name() = 'domain' or local-name() = 'checkpoint']");
    if (!place_emulator(doc, err) || !place_disks(relocation, doc, err) ||
        !place_boot_files(relocation, doc, err) || !place_consoles(relocation, doc, err)) {
        return false;
    }
    place_variables(relocation, doc);
    return true;
}
