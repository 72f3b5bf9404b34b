/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite restore: has libvirt restore a save file; a checkpoint gets new overlays first. */
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "halite/cli/commands.h"
#include "halite/cli/domain/cookie.h"
#include "halite/cli/domain/interrupt.h"
#include "halite/cli/domain/options.h"
#include "halite/cli/image/image-file.h"

DEFINE_AUTO(halite_libvirt_header)

struct restore {
    const struct domain_request *request;
    virConnect *connection;
    const char *path;
    xmlDoc *doc;
    virDomain *domain; /* NULL if libvirt knows none of this UUID. */
};

static struct halite_libvirt_header *read_header(const char *path, struct halite_error *err)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    struct halite_input input = halite_input_from_fd(&fd);
    uint8_t magic[HALITE_LIBVIRT_MAGIC_BYTES];
    struct stat status;

    if (fd < 0) {
        halite_error_set(err, HALITE_IO, "cannot open %s: %s%s", path, g_strerror(errno),
                         errno == EACCES ? "; use sudo" : "");
        return NULL;
    }
    if (fstat(fd, &status) < 0 || !S_ISREG(status.st_mode) ||
        !halite_read_at(fd, magic, sizeof(magic), 0, err) ||
        !halite_libvirt_has_magic(magic, sizeof(magic))) {
        halite_error_set(err, HALITE_FOREIGN,
                         "%s is not a libvirt save file; name one from 'virsh save', 'halite save' "
                         "or 'halite checkpoint'",
                         path);
        return NULL;
    }
    struct halite_libvirt_header *header = halite_libvirt_header_read(&input, err);

    if (!header) {
        halite_error_prefix(err, "%s", path);
    }
    return header;
}

static bool is_active(const struct restore *r)
{
    return r->domain && virDomainIsActive(r->domain) == 1;
}

static bool start(const struct restore *r, const char *xml, struct halite_error *err)
{
    g_autofree char *name = xml_text(r->doc, "/domain/name");
    unsigned flags = (r->request->paused ? VIR_DOMAIN_SAVE_PAUSED : 0) |
                     (r->request->running ? VIR_DOMAIN_SAVE_RUNNING : 0);

    if (virDomainRestoreFlags(r->connection, r->path, xml, flags) < 0) {
        return virt_fail(err, "cannot restore '%s'", name);
    }
    say("Restored '%s' from %s.", name, r->path);
    return true;
}

static bool restore_save(const struct restore *r, struct halite_error *err)
{
    if (is_active(r)) {
        return halite_fail(err, HALITE_INVALID,
                           "'%s' is running, and this file is a save, not a checkpoint: the disks "
                           "have moved on without it. To restore it anyway, 'virsh destroy' first",
                           virDomainGetName(r->domain));
    }
    return start(r, NULL, err);
}

static bool make_overlays(const struct restore *r, GPtrArray *disks, struct halite_error *err)
{
    for (guint i = 0; i < disks->len; i++) {
        struct disk *disk = disks->pdata[i];
        xmlNode *source = xml_find(disk_element(r->doc, disk->target), "source[@file]");
        g_autofree char *named = xml_text(source, "@file");
        g_autofree char *directory = r->request->overlay_dir
                                         ? g_canonicalize_filename(r->request->overlay_dir, NULL)
                                         : g_path_get_dirname(named);

        if (!(disk->live_overlay = disk_new_overlay(disk, directory, err))) {
            return false;
        }
        xml_set(source, "file", disk->live_overlay);
    }
    return true;
}

static void copy_storage(xmlNode *to, xmlNode *from)
{
    g_autoptr(GPtrArray) parts = xml_find_all(from, "driver | source | backingStore");
    g_autofree char *format = xml_text(from, "driver/@type");
    xmlNode *driver = xml_find(to, "driver");

    xml_remove(to, "source | backingStore");
    xml_set(to, "type", "file");
    for (guint i = 0; i < parts->len; i++) {
        if (driver && xml_find(parts->pdata[i], "self::driver")) {
            xml_set(driver, "type", format);
        } else {
            xmlAddChild(to, xmlDocCopyNode(parts->pdata[i], to->doc, 1));
        }
    }
}

/* Without this, the next boot would be from the disks that the restore left behind. */
static bool update_definition(const struct restore *r, const GPtrArray *disks,
                              struct halite_error *err)
{
    if (!r->domain || disks->len == 0 || virDomainIsPersistent(r->domain) != 1) {
        return true;
    }
    g_autoptr(xmlDoc) doc = xml_of_domain(r->domain, VIR_DOMAIN_XML_INACTIVE, err);

    for (guint i = 0; doc && i < disks->len; i++) {
        const struct disk *disk = disks->pdata[i];
        xmlNode *element = disk_element(doc, disk->target);

        if (element) {
            copy_storage(element, disk_element(r->doc, disk->target));
        }
    }
    return (doc && xml_define(r->connection, doc, err)) ||
           halite_fail_prefix(err, "the guest is restored, but its next boot would be from the old "
                                   "disks; correct them with 'virsh edit'");
}

/* A line for each disk, to be printed if all goes well. */
static GPtrArray *describe_disks(const struct restore *r, const GPtrArray *disks)
{
    struct halite_error ignored;
    GPtrArray *lines = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(xmlDoc) before = r->domain ? xml_of_domain(r->domain, 0, &ignored) : NULL;

    for (guint i = 0; i < disks->len; i++) {
        const struct disk *disk = disks->pdata[i];
        xmlNode *element = before ? disk_element(before, disk->target) : NULL;
        g_autofree char *old = element ? disk_element_path(r->connection, element) : NULL;

        g_ptr_array_add(lines, g_strdup_printf("%s: the guest now writes to %s%s%s.", disk->target,
                                               disk->live_overlay,
                                               old ? "; what it had before is kept in " : "",
                                               old ? old : ""));
    }
    return lines;
}

static bool check_may_replace(const struct restore *r, struct halite_error *err)
{
    if (r->domain && virDomainHasManagedSaveImage(r->domain, 0) == 1) {
        return halite_fail(err, HALITE_INVALID,
                           "'%s' has a managed save, which its next start would go back to; "
                           "start it, or use 'virsh managedsave-remove'",
                           virDomainGetName(r->domain));
    }
    if (!is_active(r)) {
        return true;
    }
    if (!r->request->force) {
        return halite_fail(err, HALITE_INVALID,
                           "'%s' is running; --force powers it off and returns to the checkpoint",
                           virDomainGetName(r->domain));
    }
    /* A running guest is not given up for a file that is plainly cut or damaged. */
    struct image_file *image = image_file_open(r->path, err);
    bool opened = image;

    image_file_free(image);
    return opened;
}

static bool restore_checkpoint(const struct restore *r, xmlDoc *cookie, struct halite_error *err)
{
    g_autoptr(GPtrArray) disks = cookie_disks(cookie, r->doc, r->request->trust_disks, err);

    if (!disks || !check_may_replace(r, err) || !make_overlays(r, disks, err) ||
        !interrupt_check(err)) {
        return false;
    }
    g_autofree char *xml = xml_format(r->doc);
    g_autoptr(GPtrArray) lines = describe_disks(r, disks);

    if (is_active(r) && virDomainDestroy(r->domain) < 0) {
        return virt_fail(err, "cannot power the domain off");
    }
    if (!start(r, xml, err)) {
        /* If we only lost the connection, the guest may be running on the overlays. */
        if (virConnectIsAlive(r->connection) != 1) {
            disks_keep_overlays(disks);
        }
        return false;
    }
    disks_keep_overlays(disks);
    for (guint i = 0; i < lines->len; i++) {
        say("%s", (const char *)lines->pdata[i]);
    }
    return update_definition(r, disks, err);
}

static bool restore(const struct domain_request *request, struct halite_error *err)
{
    AUTO(halite_libvirt_header) *header = read_header(request->operands[0], err);
    g_autoptr(virConnect) connection = header ? virt_connect(request->uri, err) : NULL;

    if (!connection || !virt_require_local(connection, err)) {
        return false;
    }
    g_autoptr(xmlDoc) doc = xml_parse(header->xml, err);
    g_autoptr(xmlDoc) cookie = doc ? xml_parse(header->cookie ?: "<cookie/>", err) : NULL;
    g_autofree char *path = realpath(request->operands[0], NULL);

    if (!cookie) {
        return halite_fail_prefix(err, "%s is damaged", request->operands[0]);
    }
    if (!path) {
        return halite_fail(err, HALITE_INVALID, "libvirt cannot open %s; name the file itself",
                           request->operands[0]);
    }
    g_autofree char *uuid = xml_text(doc, "/domain/uuid");
    g_autoptr(virDomain) domain = uuid ? virDomainLookupByUUIDString(connection, uuid) : NULL;
    struct restore r = { request, connection, path, doc, domain };

    return cookie_is_checkpoint(cookie) ? restore_checkpoint(&r, cookie, err)
                                        : restore_save(&r, err);
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = { OPTION_FORCE | OPTION_PAUSED | OPTION_RUNNING |
                                                     OPTION_OVERLAY_DIR | OPTION_TRUST_DISKS,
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
        "on the frozen disks, so that memory and disks are both those of the instant.\n\n"
        "  --force                power the domain off if it is running (checkpoints only)\n"
        "  --paused, --running    the state to leave it in (default: the one it had)\n"
        "  --overlay-dir DIR      where overlays go (default: where the checkpoint's went)\n"
        "  --trust-disks          accept frozen disks whose size or time has changed\n" HELP_CONNECT
        "\nExample:\n"
        "  halite restore --force before-upgrade.sav\n",
    .run = run,
};
