/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/disks.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "halite/base/io.h"
#include "halite/disk/layer-file.h"
#include "halite/job/program.h"
#include "halite/virt/block-job.h"

#define OVERLAY_MARK ".halite-"

enum {
    RANDOM_LETTERS = 6
};

G_DEFINE_AUTOPTR_CLEANUP_FUNC(virDomainSnapshot, virDomainSnapshotFree)

static void release_overlay(const struct disk *disk, char *path)
{
    if (path && !disk->keeps_overlays) {
        unlink(path);
    }
    g_free(path);
}

static void disk_free(void *opaque)
{
    struct disk *disk = opaque;

    release_overlay(disk, disk->restore_overlay);
    release_overlay(disk, disk->live_overlay);
    g_free(disk->target);
    g_free(disk->path);
    g_free(disk->format);
    g_free(disk->digest);
    g_free(disk);
}

GPtrArray *disks_new(void)
{
    return g_ptr_array_new_with_free_func(disk_free);
}

struct disk *disks_add(GPtrArray *disks, const char *target)
{
    struct disk *disk = g_new0(struct disk, 1);

    disk->target = g_strdup(target);
    g_ptr_array_add(disks, disk);
    return disk;
}

void disks_keep_overlays(GPtrArray *disks)
{
    for (guint i = 0; i < disks->len; i++) {
        struct disk *disk = disks->pdata[i];

        disk->keeps_overlays = true;
    }
}

xmlNode *disk_element(xmlDoc *doc, const char *target)
{
    g_autoptr(GPtrArray) elements = xml_find_all(doc, "/domain/devices/disk");

    for (guint i = 0; i < elements->len; i++) {
        g_autofree char *name = xml_text(elements->pdata[i], "target/@dev");

        if (g_strcmp0(name, target) == 0) {
            return elements->pdata[i];
        }
    }
    return NULL;
}

bool disk_element_list_chain(xmlNode *element, xmlNode *live)
{
    xmlNode *chain = xml_find(live, "backingStore");

    if (!element || !chain) {
        return false;
    }
    xml_remove(element, "backingStore");
    chain = xmlAddChild(element, xmlDocCopyNode(chain, element->doc, 1));
    xml_remove(chain, "descendant-or-self::*/@index");
    return true;
}

guint disk_element_listed_depth(xmlNode *element)
{
    g_autoptr(GPtrArray) layers = xml_find_all(element, ".//backingStore[source]");

    return layers->len;
}

void disk_element_forget_partial_chain(virConnect *connection, xmlNode *element)
{
    g_autoptr(GPtrArray) chain = chain_of(connection, element);
    const struct layer *last = chain->pdata[chain->len - 1];

    if (chain->len > 1 + disk_element_listed_depth(element) || last->is_unread) {
        xml_remove(element, "backingStore");
    }
}

static xmlNode *add_plain_source(xmlNode *parent, const char *path)
{
    struct stat status;
    bool is_block = stat(path, &status) == 0 && S_ISBLK(status.st_mode);

    xml_set(parent, "type", is_block ? "block" : "file");
    return xml_add(parent, "source", is_block ? "dev" : "file", path, NULL);
}

/* A layer that was listed keeps what its <source> had in it, such as a security label. */
static void add_source(xmlNode *parent, const struct halite_layer *layer,
                       const GPtrArray *old_sources)
{
    xmlNode *source = add_plain_source(parent, layer->path);
    g_autofree char *data_file = halite_layer_data_file(layer->path, layer->format);

    for (guint i = 0; i < old_sources->len; i++) {
        xmlNode *old = old_sources->pdata[i];
        g_autofree char *named = xml_text(old, "@file | @dev");

        if (xml_find(parent, "self::disk") ? i == 0 : g_strcmp0(named, layer->path) == 0) {
            xmlAddChildList(source, xmlDocCopyNodeList(parent->doc, old->children));
            break;
        }
    }
    /* libvirt gives QEMU only the data files that are listed. Before 10.10 it ignores them. */
    xml_remove(source, "dataStore");
    if (data_file) {
        xmlNode *store = xml_add(source, "dataStore", NULL);

        xml_add(store, "format", "type", "raw", NULL);
        add_plain_source(store, data_file);
    }
}

void disk_element_set_chain(xmlNode *element, const GPtrArray *layers)
{
    g_autoptr(xmlDoc) old = xmlNewDoc(NULL);
    const struct halite_layer *layer = layers->pdata[0];
    xmlNode *parent = element;
    struct halite_error ignored;

    xmlDocSetRootElement(old, xmlDocCopyNode(element, old, 1));
    g_autoptr(GPtrArray) sources = xml_find_all(old, "/disk/source | //backingStore/source");
    xmlNode *remote = xml_find(old, "//backingStore[source/@protocol]");

    xml_remove(element, "source | backingStore");
    xml_set(xml_find(element, "driver") ?: xml_add(element, "driver", "name", "qemu", NULL), "type",
            layer->format);
    add_source(element, layer, sources);
    for (guint i = 1; i < layers->len; i++) {
        layer = layers->pdata[i];
        parent = xml_add(parent, "backingStore", NULL);
        xml_add(parent, "format", "type", layer->format, NULL);
        add_source(parent, layer, sources);
    }
    AUTO(halite_layer_file) *bottom =
        g_str_equal(layer->format, "raw") ? NULL : halite_layer_file_read(layer->path, &ignored);

    if (remote) {
        xml_remove(xmlAddChild(parent, xmlDocCopyNode(remote, element->doc, 1)), ".//@index");
    } else if (bottom && bottom->backing && *bottom->backing != '/') {
        xml_remove(element, "backingStore");
    } else if (parent != element) {
        xml_add(parent, "backingStore", NULL);
    }
}

void disk_element_cover(xmlNode *element, const struct disk *disk, const char *overlay)
{
    xmlNode *source = xml_find(element, "source"), *chain = xml_find(element, "backingStore");
    xmlNode *backing =
        xml_add(element, "backingStore", "type", disk->is_block ? "block" : "file", NULL);

    xml_add(backing, "format", "type", disk->format, NULL);
    xmlUnlinkNode(source);
    xmlAddChild(backing, source);
    /* A backing store cannot be a pool's volume, so it is always named by path. */
    xml_remove(source, "@*");
    xml_set(source, disk->is_block ? "dev" : "file", disk->path);
    if (chain) {
        xmlUnlinkNode(chain);
        xmlAddChild(backing, chain);
    }
    xml_set(element, "type", "file");
    xml_set(xml_find(element, "driver"), "type", "qcow2");
    xml_add(element, "source", "file", overlay, NULL);
}

static const char *why_not_freezable(virConnect *connection, xmlNode *element)
{
    static const char *const reasons[][2] = {
        { "mirror", "has a block job; finish it with 'virsh blockjob'" },
        { "shareable", "is shared with other domains; detach it, or make it <readonly/>" },
        { "transient", "is <transient/>, so its data would not last; remove that" },
        { ".//encryption", "is encrypted, and its overlays would not be; use 'halite save'" },
        { "self::*[@device = 'lun']", "is a SCSI passthrough; attach it as device='disk'" },
        { "self::*[@snapshot = 'no' or @snapshot = 'manual']",
          "is excluded from snapshots; remove its snapshot= attribute, or make it <readonly/>" },
        { "source/slices", "is not a whole image; use 'halite save'" },
    };

    for (size_t i = 0; i < G_N_ELEMENTS(reasons); i++) {
        if (xml_find(element, reasons[i][0])) {
            return reasons[i][1];
        }
    }
    g_autofree char *path = disk_element_path(connection, element);

    return path && path[0] == '/' && xml_find(element, "driver/@type")
               ? NULL
               : "is not a local file or block device; use 'halite save'";
}

static bool check_freezable(virConnect *connection, xmlNode *element, struct halite_error *err)
{
    g_autofree char *target = xml_text(element, "target/@dev");
    const char *reason = why_not_freezable(connection, element);

    if (reason) {
        return halite_fail(err, HALITE_UNSUPPORTED, "cannot snapshot disk %s, which %s", target,
                           reason);
    }
    return chain_check_depth(connection, element, 1, err) &&
           (chain_check_parts(connection, element, err) ||
            halite_fail_prefix(err, "cannot snapshot disk %s", target));
}

bool disks_check_freezable(virConnect *connection, xmlDoc *doc, struct halite_error *err)
{
    g_autoptr(GPtrArray) elements = xml_find_all(doc, WRITABLE_DISKS);

    for (guint i = 0; i < elements->len; i++) {
        if (!check_freezable(connection, elements->pdata[i], err)) {
            return false;
        }
    }
    return true;
}

bool disk_image_capacity(const char *path, const char *format, uint64_t *bytes,
                         struct halite_error *err)
{
    const char *argv[] = { "qemu-img", "info", "--output=json", "-U", "-f", format, path, NULL };
    g_autofree char *text = NULL;
    g_autoptr(json_object) info = program_run(argv, &text, err) ? json_tokener_parse(text) : NULL;

    *bytes = json_count(info, "virtual-size");
    return text;
}

static bool add_disk(GPtrArray *disks, virDomain *domain, xmlNode *element,
                     struct halite_error *err)
{
    g_autofree char *target = xml_text(element, "target/@dev");
    struct disk *disk = disks_add(disks, target);
    virDomainBlockInfo info;
    struct stat status;

    disk->path = disk_element_path(virDomainGetConnect(domain), element);
    disk->format = xml_text(element, "driver/@type");
    if (!disk->path) {
        return virt_fail(err, "cannot find disk %s", target);
    }
    if (stat(disk->path, &status) < 0) {
        return halite_fail(err, HALITE_IO, "cannot reach disk %s at %s: %s%s", target, disk->path,
                           g_strerror(errno), errno == EACCES ? "; use sudo" : "");
    }
    disk->is_block = S_ISBLK(status.st_mode);
    /* libvirt looks up a pool's volume only when it starts the domain. */
    if (xml_find(element, "source/@pool") && !xml_find(element, "/domain/@id")) {
        return disk_image_capacity(disk->path, disk->format, &disk->capacity_bytes, err);
    }
    if (virDomainGetBlockInfo(domain, target, &info, 0) < 0) {
        return virt_fail(err, "cannot find the size of disk %s", target);
    }
    disk->capacity_bytes = info.capacity;
    return true;
}

GPtrArray *disks_of_domain(virDomain *domain, xmlDoc *doc, const char *const *skipped,
                           struct halite_error *err)
{
    g_autoptr(GPtrArray) disks = disks_new();
    g_autoptr(GPtrArray) elements = xml_find_all(doc, WRITABLE_DISKS);

    for (guint i = 0; i < elements->len; i++) {
        g_autofree char *target = xml_text(elements->pdata[i], "target/@dev");

        if (skipped && g_strv_contains(skipped, target)) {
            continue;
        }
        if (!check_freezable(virDomainGetConnect(domain), elements->pdata[i], err) ||
            !add_disk(disks, domain, elements->pdata[i], err)) {
            return NULL;
        }
    }
    return g_steal_pointer(&disks);
}

/* web.qcow2, and any overlay on it, give web.halite-XXXXXX.qcow2. */
char *disk_overlay_name(const char *path, const char *directory)
{
    static const char letters[] = G_CSET_A_2_Z G_CSET_a_2_z G_CSET_DIGITS;
    g_autofree char *stem = g_path_get_basename(path);
    char *end = strstr(stem, OVERLAY_MARK), random[RANDOM_LETTERS + 1] = "";
    struct stat status;

    if (end || (end = strrchr(stem, '.'))) {
        *end = '\0';
    }
    for (;;) {
        for (int i = 0; i < RANDOM_LETTERS; i++) {
            random[i] = letters[g_random_int_range(0, sizeof(letters) - 1)];
        }
        g_autofree char *name = g_strdup_printf("%s" OVERLAY_MARK "%s.qcow2", stem, random);
        g_autofree char *overlay = g_build_filename(directory, name, NULL);

        if (lstat(overlay, &status) < 0) {
            return g_steal_pointer(&overlay);
        }
    }
}

bool disk_has_overlay_name(const char *path)
{
    g_autofree char *name = g_path_get_basename(path);

    return g_pattern_match_simple("*" OVERLAY_MARK "??????.qcow2", name);
}

void disks_name_overlays(GPtrArray *disks, const char *chosen, const char *for_devices)
{
    for (guint i = 0; i < disks->len; i++) {
        struct disk *disk = disks->pdata[i];
        g_autofree char *directory = chosen           ? g_canonicalize_filename(chosen, NULL)
                                     : disk->is_block ? g_strdup(for_devices)
                                                      : g_path_get_dirname(disk->path);

        disk->live_overlay = disk_overlay_name(disk->path, directory);
    }
}

/* Whoever chose these for a disk chose them for what the guest writes to it. */
static char *overlay_options(const struct disk *disk)
{
    struct halite_error ignored;
    AUTO(halite_layer_file) *file =
        g_str_equal(disk->format, "qcow2") ? halite_layer_file_read(disk->path, &ignored) : NULL;
    GString *options = g_string_new(NULL);

    g_string_printf(options, "size=%" PRIu64, disk->capacity_bytes);
    if (file && file->cluster_bytes) {
        g_string_append_printf(options, ",cluster_size=%" PRIu32 "%s%s", file->cluster_bytes,
                               file->has_extended_l2 ? ",extended_l2=on" : "",
                               file->uses_zstd ? ",compression_type=zstd" : "");
    }
    return g_string_free(options, false);
}

static bool format_overlay(const struct disk *disk, const char *path, struct halite_error *err)
{
    g_autofree char *options = overlay_options(disk);
    /* -u, because the running guest has the backing file locked. */
    const char *argv[] = { "qemu-img", "create", "-q",         "-u", "-f",    "qcow2", "-b",
                           disk->path, "-F",     disk->format, "-o", options, path,    NULL };

    return program_run(argv, NULL, err) || halite_fail_prefix(err, "cannot make an overlay");
}

/* Where libvirt does not change owners, QEMU can open the overlay if it could open the disk. */
static void copy_ownership(const struct disk *disk, int fd)
{
    struct stat status;

    if (stat(disk->path, &status) == 0 && fchown(fd, status.st_uid, status.st_gid) == 0) {
        fchmod(fd, 0600 | (status.st_mode & S_IWGRP ? 0060 : 0));
    }
}

bool disk_make_overlay(const struct disk *disk, const char *path, struct halite_error *err)
{
    g_autofree char *directory = g_path_get_dirname(path);
    AUTO_CLOSE int fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    AUTO_CLOSE int directory_fd = fd < 0 ? -1 : open(directory, O_RDONLY | O_CLOEXEC);

    if (fd < 0) {
        return halite_fail(
            err, HALITE_IO, "cannot make an overlay for disk %s in %s: %s; use %s--overlay-dir",
            disk->target, directory, g_strerror(errno), errno == EACCES ? "sudo, or " : "");
    }
    if (!format_overlay(disk, path, err) || !halite_sync(fd, err) ||
        (directory_fd >= 0 && !halite_sync(directory_fd, err))) {
        unlink(path);
        return false;
    }
    copy_ownership(disk, fd);
    return true;
}

bool disks_make_overlays(const GPtrArray *disks, struct halite_error *err)
{
    for (guint i = 0; i < disks->len; i++) {
        const struct disk *disk = disks->pdata[i];

        if (!disk_make_overlay(disk, disk->live_overlay, err)) {
            return false;
        }
    }
    return true;
}

void disks_flush(const GPtrArray *disks)
{
    /* The second round writes what the guest added during the first. */
    for (guint i = 0; i < 2 * disks->len; i++) {
        const struct disk *disk = disks->pdata[i % disks->len];
        AUTO_CLOSE int fd = open(disk->path, O_RDONLY | O_CLOEXEC);

        if (fd >= 0) {
            fdatasync(fd);
        }
    }
}

static char *snapshot_request(xmlDoc *live, const GPtrArray *disks)
{
    g_autoptr(xmlDoc) doc = xmlNewDoc(NULL);
    g_autoptr(GPtrArray) elements = xml_find_all(live, "/domain/devices/disk");

    xmlDocSetRootElement(doc, xmlNewDocNode(doc, NULL, BAD_CAST "domainsnapshot", NULL));
    xmlNode *list = xml_add(xmlDocGetRootElement(doc), "disks", NULL);

    for (guint i = 0, next = 0; i < elements->len; i++) {
        g_autofree char *target = xml_text(elements->pdata[i], "target/@dev");
        const struct disk *disk = next < disks->len ? disks->pdata[next] : NULL;
        xmlNode *entry = xml_add(list, "disk", "name", target, "snapshot", "no", NULL);

        if (disk && strcmp(disk->target, target) == 0) {
            xml_set(entry, "snapshot", "external");
            xml_add(entry, "driver", "type", "qcow2", NULL);
            xml_add(entry, "source", "file", disk->live_overlay, NULL);
            next++;
        }
    }
    return xml_format(doc);
}

bool disks_freeze(virDomain *domain, xmlDoc *live, const GPtrArray *disks, struct halite_error *err)
{
    if (disks->len == 0) {
        return true;
    }
    g_autofree char *request = snapshot_request(live, disks);
    g_autoptr(virDomainSnapshot) snapshot = virDomainSnapshotCreateXML(
        domain, request,
        VIR_DOMAIN_SNAPSHOT_CREATE_DISK_ONLY | VIR_DOMAIN_SNAPSHOT_CREATE_ATOMIC |
            VIR_DOMAIN_SNAPSHOT_CREATE_REUSE_EXT | VIR_DOMAIN_SNAPSHOT_CREATE_NO_METADATA);

    return snapshot || virt_fail(err, "cannot snapshot the disks");
}

static bool names(virConnect *connection, xmlNode *element, const char *path)
{
    g_autofree char *named = element ? disk_element_path(connection, element) : NULL;

    return g_strcmp0(named, path) == 0;
}

bool disks_are_frozen(virConnect *connection, xmlDoc *live, const GPtrArray *disks)
{
    for (guint i = 0; i < disks->len; i++) {
        const struct disk *disk = disks->pdata[i];
        xmlNode *element = disk_element(live, disk->target);

        if (!names(connection, element, disk->live_overlay) ||
            !names(connection, xml_find(element, "backingStore"), disk->path)) {
            return false;
        }
    }
    return true;
}

/* Copies what the guest has written to the overlay into the disk, and moves the guest back. */
static bool merge_overlay(virDomain *domain, const struct disk *disk, struct halite_error *err)
{
    g_autoptr(xmlDoc) live = xml_of_domain(domain, 0, err);
    const char *target = disk->target;

    if (!live) {
        return false;
    }
    /* Merging any other top would write to an image that someone else has frozen. */
    if (!names(virDomainGetConnect(domain), disk_element(live, target), disk->live_overlay)) {
        return halite_fail(err, HALITE_IO, "another overlay has been put on it");
    }
    if (virDomainBlockCommit(domain, target, NULL, NULL, 0,
                             VIR_DOMAIN_BLOCK_COMMIT_ACTIVE | VIR_DOMAIN_BLOCK_COMMIT_SHALLOW) <
        0) {
        return virt_fail(err, "cannot merge it");
    }
    return block_job_pivot(domain, target, false, err);
}

static bool is_unused(virDomain *domain, const char *overlay, unsigned flags)
{
    g_autofree char *name = g_strdup(g_strrstr(overlay, OVERLAY_MARK));
    g_autofree char *text = virDomainGetXMLDesc(domain, flags);

    return text && !strstr(text, name);
}

void disks_thaw(virDomain *domain, GPtrArray *disks, bool were_frozen)
{
    for (guint i = 0; i < disks->len; i++) {
        struct disk *disk = disks->pdata[i];
        struct halite_error err = { .message = "the definition names it" };

        /* An overlay that the guest has been on holds its writes, whatever names it now. */
        if (((!were_frozen && is_unused(domain, disk->live_overlay, 0)) ||
             merge_overlay(domain, disk, &err)) &&
            is_unused(domain, disk->live_overlay, 0) &&
            is_unused(domain, disk->live_overlay, VIR_DOMAIN_XML_INACTIVE)) {
            continue;
        }
        progress_note("disk %s stays on the overlay %s, with nothing lost (%s); "
                      "'virsh blockcommit --active --shallow --pivot' merges it",
                      disk->target, disk->live_overlay, err.message);
        g_clear_pointer(&disk->live_overlay, g_free);
    }
}
