/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/disks.h"

#include <errno.h>
#include <sys/stat.h>

#include "halite/disk/qemu-img.h"
#include "halite/disk/stub.h"

G_DEFINE_AUTOPTR_CLEANUP_FUNC(virDomainSnapshot, virDomainSnapshotFree)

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
    XML_FOR_EACH (element, doc, WRITABLE_DISKS) {
        if (!check_freezable(connection, element, err)) {
            return false;
        }
    }
    return true;
}

static bool add_disk(GPtrArray *disks, virDomain *domain, xmlNode *element,
                     struct halite_error *err)
{
    g_autofree char *target = xml_text(element, "target/@dev");
    struct halite_disk *disk = halite_disk_new(target, 0);
    struct halite_layer *top = halite_chain_add(disk->layers, NULL, NULL);
    virDomainBlockInfo info;
    struct stat status;

    g_ptr_array_add(disks, disk);
    top->path = disk_element_path(virDomainGetConnect(domain), element);
    top->format = xml_text(element, "driver/@type");
    if (!top->path) {
        return virt_fail(err, "cannot find disk %s", target);
    }
    if (stat(top->path, &status) < 0) {
        return halite_fail(err, HALITE_IO, "cannot reach disk %s at %s: %s%s", target, top->path,
                           g_strerror(errno), errno == EACCES ? "; use sudo" : "");
    }
    /* libvirt looks up a pool's volume only when it starts the domain. */
    if (xml_find(element, "source/@pool") && !xml_find(element, "/domain/@id")) {
        return qemu_img_capacity(top, &disk->capacity_bytes, err);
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
    g_autoptr(GPtrArray) disks = halite_disks_new();

    XML_FOR_EACH (element, doc, WRITABLE_DISKS) {
        g_autofree char *target = xml_text(element, "target/@dev");

        if (skipped && g_strv_contains(skipped, target)) {
            continue;
        }
        if (!check_freezable(virDomainGetConnect(domain), element, err) ||
            !add_disk(disks, domain, element, err)) {
            return NULL;
        }
    }
    return g_steal_pointer(&disks);
}

/* The domain may be given other disks meanwhile. */
static bool find_stub(const void *opaque, char **found, struct halite_error *err)
{
    virDomain *domain = (virDomain *)opaque;
    g_autoptr(xmlDoc) doc = xml_of_domain(domain, 0, err);

    XML_FOR_EACH (element, doc, WRITABLE_DISKS) {
        g_autoptr(GPtrArray) chain = disk_element_chain(virDomainGetConnect(domain), element);

        *found = *found ?: g_strdup(halite_chain_find_stub(chain));
    }
    return doc;
}

bool disks_await_fetch(virDomain *domain, struct halite_error *err)
{
    return halite_stub_await(find_stub, domain, err);
}

const struct halite_disk *disks_find(const GPtrArray *disks, const char *target)
{
    FOR_EACH (const struct halite_disk, disk, disks) {
        if (g_strcmp0(disk->target, target) == 0) {
            return disk;
        }
    }
    return NULL;
}

void disks_flush(const GPtrArray *disks)
{
    /* The second round writes what the guest added during the first. */
    for (guint i = 0; i < 2 * disks->len; i++) {
        const struct halite_disk *disk = disks->pdata[i % disks->len];

        halite_layer_sync(halite_disk_top(disk)->path, IGNORE_ERROR);
    }
}

static char *snapshot_request(xmlDoc *live, const GPtrArray *disks)
{
    g_autoptr(xmlDoc) doc = xmlNewDoc(NULL);

    xmlDocSetRootElement(doc, xmlNewDocNode(doc, NULL, BAD_CAST "domainsnapshot", NULL));
    xmlNode *list = xml_add(xmlDocGetRootElement(doc), "disks", NULL);

    XML_FOR_EACH (element, live, "/domain/devices/disk") {
        g_autofree char *target = xml_text(element, "target/@dev");
        const struct halite_disk *disk = disks_find(disks, target);
        xmlNode *entry = xml_add(list, "disk", "name", target, "snapshot", "no", NULL);

        if (disk) {
            xml_set(entry, "snapshot", "external");
            xml_add(entry, "driver", "type", "qcow2", NULL);
            xml_add(entry, "source", "file", disk->live_overlay, NULL);
        }
    }
    return xml_format(doc);
}

bool disks_freeze(virDomain *domain, xmlDoc *live, const GPtrArray *disks, bool quiesces,
                  struct halite_error *err)
{
    if (disks->len == 0) {
        return true;
    }
    g_autofree char *request = snapshot_request(live, disks);
    g_autoptr(virDomainSnapshot) snapshot = virDomainSnapshotCreateXML(
        domain, request,
        VIR_DOMAIN_SNAPSHOT_CREATE_DISK_ONLY | VIR_DOMAIN_SNAPSHOT_CREATE_ATOMIC |
            VIR_DOMAIN_SNAPSHOT_CREATE_REUSE_EXT | VIR_DOMAIN_SNAPSHOT_CREATE_NO_METADATA |
            (quiesces ? VIR_DOMAIN_SNAPSHOT_CREATE_QUIESCE : 0));

    return snapshot || virt_fail(err, "cannot snapshot the disks");
}

static bool names(virConnect *connection, xmlNode *element, const char *path)
{
    g_autofree char *named = element ? disk_element_path(connection, element) : NULL;

    return g_strcmp0(named, path) == 0;
}

bool disks_are_frozen(virConnect *connection, xmlDoc *live, const GPtrArray *disks)
{
    FOR_EACH (const struct halite_disk, disk, disks) {
        xmlNode *element = disk_element(live, disk->target);

        if (!names(connection, element, disk->live_overlay) ||
            !names(connection, xml_find(element, "backingStore"), halite_disk_top(disk)->path)) {
            return false;
        }
    }
    return true;
}
