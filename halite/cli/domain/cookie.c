/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/domain/cookie.h"

#include <inttypes.h>

#include "halite/cli/domain/stamp.h"

#define CHECKPOINT "/cookie/halite:checkpoint"

/* A commit into any file beneath a frozen disk changes that disk too. */
static void stamp_backing_files(xmlNode *entry, xmlNode *element)
{
    g_autoptr(GPtrArray) files =
        xml_find_all(element, ".//backingStore/source/@*[name() = 'file' or name() = 'dev']");

    for (guint i = 0; i < files->len; i++) {
        g_autofree char *path = xml_text(files->pdata[i], ".");
        g_autofree char *stamp = stamp_of(path);

        if (stamp) {
            xml_add(entry, "backing", "file", path, "stamp", stamp, NULL);
        }
    }
}

char *cookie_format(xmlDoc *live, const GPtrArray *disks)
{
    g_autoptr(xmlDoc) doc = xmlNewDoc(NULL);
    xmlNode *root = xmlNewDocNode(doc, NULL, BAD_CAST "cookie", NULL);
    xmlNode *cpu = xml_find(live, "/domain/cpu");

    xmlDocSetRootElement(doc, root);
    /* The CPU that the guest really has, where the XML says only what was asked for. */
    if (cpu) {
        xmlAddChild(root, xmlDocCopyNode(cpu, doc, 1));
    }
    xmlNode *checkpoint = xml_add(root, "checkpoint", NULL);

    xml_set_namespace(checkpoint, "halite", XML_NS_HALITE);
    for (guint i = 0; i < disks->len; i++) {
        const struct disk *disk = disks->pdata[i];
        g_autofree char *capacity = g_strdup_printf("%" PRIu64, disk->capacity_bytes);
        g_autofree char *stamp = stamp_of(disk->path);
        xmlNode *entry = xml_add(checkpoint, "disk", "target", disk->target, "capacity", capacity,
                                 "stamp", stamp, NULL);

        stamp_backing_files(entry, disk_element(live, disk->target));
    }
    return xml_format(doc);
}

bool cookie_is_checkpoint(xmlDoc *cookie)
{
    return xml_find(cookie, CHECKPOINT);
}

/*
 * A disk that cannot be told about is only noted in *doubt. Its remedy, trusting the disks, must
 * not be offered while another is known to have changed.
 */
static bool check_unchanged(const char *path, xmlNode *entry, bool trusted,
                            struct halite_error *doubt, struct halite_error *err)
{
    g_autofree char *then = xml_text(entry, "@stamp");

    if (stamp_check(path, then, trusted, err)) {
        return true;
    }
    *doubt = *err;
    return err->code == HALITE_UNSUPPORTED;
}

/* These are known by their old paths, so trusting the disks must also allow that they moved. */
static bool check_backing_files(xmlNode *entry, struct halite_error *doubt,
                                struct halite_error *err)
{
    g_autoptr(GPtrArray) files = xml_find_all(entry, "halite:backing[@file]");

    for (guint i = 0; i < files->len; i++) {
        g_autofree char *path = xml_text(files->pdata[i], "@file");

        if (!check_unchanged(path, files->pdata[i], false, doubt, err)) {
            return false;
        }
    }
    return true;
}

static bool add_disk(GPtrArray *disks, xmlNode *entry, xmlDoc *domain, bool trusted,
                     struct halite_error *doubt, struct halite_error *err)
{
    g_autofree char *target = xml_text(entry, "@target");
    g_autofree char *capacity = xml_text(entry, "@capacity");
    xmlNode *element = target ? disk_element(domain, target) : NULL;
    struct disk *disk = disks_add(disks, target);

    if (!element || !capacity ||
        !g_ascii_string_to_unsigned(capacity, 10, 0, INT64_MAX, &disk->capacity_bytes, NULL)) {
        return halite_fail(err, HALITE_CORRUPT, "the checkpoint's list of disks is damaged");
    }
    disk->path = xml_text(element, "backingStore/source/@file | backingStore/source/@dev");
    disk->format = xml_text(element, "backingStore/format/@type");
    if (!disk->path || disk->path[0] != '/' || !disk->format ||
        !xml_find(element, "self::*[driver]/source/@file")) {
        return halite_fail(err, HALITE_CORRUPT,
                           "disk %s is no longer an overlay on a <backingStore>; put that back "
                           "with 'virsh save-image-edit'",
                           target);
    }
    return check_unchanged(disk->path, entry, trusted, doubt, err) &&
           (trusted || check_backing_files(entry, doubt, err));
}

GPtrArray *cookie_disks(xmlDoc *cookie, xmlDoc *domain, bool trusted, struct halite_error *err)
{
    g_autoptr(GPtrArray) disks = disks_new();
    g_autoptr(GPtrArray) entries = xml_find_all(cookie, CHECKPOINT "/halite:disk");
    struct halite_error doubt = { .code = HALITE_OK };

    for (guint i = 0; i < entries->len; i++) {
        if (!add_disk(disks, entries->pdata[i], domain, trusted, &doubt, err)) {
            return NULL;
        }
    }
    if (doubt.code != HALITE_OK) {
        *err = doubt;
        return NULL;
    }
    return g_steal_pointer(&disks);
}
