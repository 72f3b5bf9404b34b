/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/cookie.h"

#include <inttypes.h>

#include "halite/catalogue/integrity.h"

#define CHECKPOINT "/cookie/halite:checkpoint"

/* A commit into any file beneath a frozen disk changes that disk too. */
void cookie_set_disk(xmlNode *entry, const struct halite_disk *disk)
{
    xml_remove(entry, "@digest | halite:backing");
    xml_set(entry, "stamp", halite_disk_top(disk)->stamp ?: "");
    if (disk->digest) {
        xml_set(entry, "digest", disk->digest);
    }
    for (guint i = 1; i < disk->layers->len; i++) {
        const struct halite_layer *layer = disk->layers->pdata[i];

        /* An empty stamp matches nothing, so an image that cannot be reached is left out. */
        if (layer->path && (layer->stamp || access(layer->path, F_OK) == 0)) {
            xml_add(entry, "backing", "file", layer->path, "stamp", layer->stamp ?: "", NULL);
        }
    }
}

char *cookie_format(const struct halite_checkpoint *checkpoint, xmlDoc *live)
{
    g_autoptr(xmlDoc) doc = xmlNewDoc(NULL);
    xmlNode *root = xmlNewDocNode(doc, NULL, BAD_CAST "cookie", NULL);
    xmlNode *cpu = xml_find(live, "/domain/cpu");
    g_autoptr(GDateTime) now = g_date_time_new_now_utc();
    g_autofree char *created = g_date_time_format_iso8601(now);

    xmlDocSetRootElement(doc, root);
    /* The CPU that the guest really has, where the XML says only what was asked for. */
    if (cpu) {
        xmlAddChild(root, xmlDocCopyNode(cpu, doc, 1));
    }
    xmlNode *list = xml_add(root, "checkpoint", "created", created, NULL);

    xml_set_namespace(list, "halite", XML_NS_HALITE);
    FOR_EACH (const struct halite_disk, disk, checkpoint->disks) {
        g_autofree char *capacity = g_strdup_printf("%" PRIu64, disk->capacity_bytes);

        cookie_set_disk(xml_add(list, "disk", "target", disk->target, "capacity", capacity, NULL),
                        disk);
    }
    return xml_format(doc);
}

bool cookie_is_checkpoint(xmlDoc *cookie)
{
    return xml_find(cookie, CHECKPOINT);
}

static void add_stamped_layer(struct halite_disk *disk, xmlNode *entry)
{
    g_autofree char *path = xml_text(entry, "@file"), *stamp = xml_text(entry, "@stamp");

    halite_disk_add_layer(disk, path, NULL, stamp);
}

/*
 * The XML may have been edited. With a digest, its chain is what counts, and the stamps hold only
 * if it is as long as it was. Without one, all that can be checked is the files that were stamped.
 */
static void add_backing_files(struct halite_disk *disk, xmlNode *entry, xmlNode *frozen)
{
    g_autoptr(GPtrArray) files = xml_find_all(entry, "halite:backing[@file]");

    disk_element_add_backing(frozen, disk);
    bool is_as_long = disk->layers->len == files->len + 1;

    for (guint i = 0; is_as_long && i < files->len; i++) {
        struct halite_layer *layer = disk->layers->pdata[i + 1];

        layer->stamp = xml_text(files->pdata[i], "@stamp");
    }
    if (!is_as_long && disk->digest) {
        g_clear_pointer(&((struct halite_layer *)disk->layers->pdata[0])->stamp, g_free);
    } else if (!is_as_long) {
        g_ptr_array_set_size(disk->layers, 1);
        for (guint i = 0; i < files->len; i++) {
            add_stamped_layer(disk, files->pdata[i]);
        }
    }
}

static bool read_disk(struct halite_checkpoint *checkpoint, xmlNode *entry, xmlDoc *domain,
                      struct halite_error *err)
{
    g_autofree char *target = xml_text(entry, "@target");
    g_autofree char *capacity = xml_text(entry, "@capacity");
    xmlNode *element = target ? disk_element(domain, target) : NULL;
    struct halite_disk *disk = halite_checkpoint_add_disk(checkpoint, target, 0);

    if (!element || !capacity ||
        !g_ascii_string_to_unsigned(capacity, 10, 0, INT64_MAX, &disk->capacity_bytes, NULL)) {
        return halite_fail(
            err, HALITE_CORRUPT,
            "the list of disks in the checkpoint file is damaged; use another copy of it");
    }
    g_autofree char *path =
        xml_text(element, "backingStore/source/@file | backingStore/source/@dev");
    g_autofree char *format = xml_text(element, "backingStore/format/@type");
    g_autofree char *stamp = xml_text(entry, "@stamp");

    if (!path || path[0] != '/' || !format || !xml_find(element, "self::*[driver]/source/@file")) {
        return halite_fail(err, HALITE_CORRUPT,
                           "disk %s is no longer an overlay on a <backingStore>; put that back "
                           "with 'virsh save-image-edit'",
                           target);
    }
    disk->digest = xml_text(entry, "@digest");
    halite_disk_add_layer(disk, path, format, stamp);
    add_backing_files(disk, entry, xml_find(element, "backingStore"));
    return true;
}

bool cookie_read(xmlDoc *cookie, xmlDoc *domain, struct halite_checkpoint *checkpoint,
                 struct halite_error *err)
{
    g_autofree char *created = xml_text(cookie, CHECKPOINT "/@created");
    g_autoptr(GDateTime) date = created ? g_date_time_new_from_iso8601(created, NULL) : NULL;

    if (date && g_date_time_to_unix(date) > 0) {
        checkpoint->created_us =
            g_date_time_to_unix(date) * G_USEC_PER_SEC + g_date_time_get_microsecond(date);
    }
    XML_FOR_EACH (entry, cookie, CHECKPOINT "/halite:disk") {
        if (!read_disk(checkpoint, entry, domain, err)) {
            return false;
        }
    }
    return true;
}

bool cookie_import(const struct save_file *file, bool trusts_disks,
                   struct halite_checkpoint *checkpoint, struct halite_error *err)
{
    checkpoint->was_running = file->header->was_running;
    return cookie_read(file->cookie, file->doc, checkpoint, err) &&
           integrity_check_disks(NULL, checkpoint, trusts_disks ? CHECK_PRESENT : CHECK_QUICK, err);
}
