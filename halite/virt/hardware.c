/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/hardware.h"

#include <string.h>

/* The devices that are attached and detached one by one. Equal ones are told apart by their order.
 */
static const struct kind {
    const char *xpath;    /* Within <devices>. */
    const char *identity; /* What makes two devices the same. */
    const char *name;     /* For people. */
} kinds[] = {
    /* The medium of a removable drive is a setting: an installer's is gone at the next boot. */
    { "disk",
      "target/@dev | @device | readonly | self::*[readonly][@device = 'disk']/source/@*"
      "[name() = 'file' or name() = 'dev' or name() = 'volume' or name() = 'name']",
      "target/@dev" },
    { "interface", "mac/@address", "mac/@address" },
    { "filesystem", "target/@dir", "target/@dir" },
    { "channel[target/@name]", "target/@name", "target/@name" },
    { "shmem", "@name", "@name" },
    { "hostdev", "source/vendor/@id | source/product/@id | source[not(vendor)]/address/@*",
      "@type" },
    { "input[@bus != 'ps2']", "@type | @bus", "@type" },
    { "watchdog[@model != 'itco']", "@model", "@model" },
    { "rng | sound | tpm | vsock", "@model", "@model" },
    { "redirdev", "@type", "@type" },
};

/* libvirt leaves some of these out of a save file, so one that is not there may still be needed. */
static const struct kind controllers = { "controller", "@type | @index", "@type" };

static bool are_alike(xmlNode *a, xmlNode *b, const char *xpath)
{
    g_autofree char *first = xml_signature(a, xpath), *second = xml_signature(b, xpath);

    return xmlStrEqual(a->name, b->name) && strcmp(first, second) == 0;
}

/* The devices of this kind that `devices` has and `others` lacks. */
static GPtrArray *find_unmatched(xmlNode *devices, xmlNode *others, const struct kind *kind)
{
    GPtrArray *unmatched = xml_find_all(devices, kind->xpath);

    XML_FOR_EACH (candidate, others, kind->xpath) {
        for (guint j = 0; j < unmatched->len; j++) {
            if (are_alike(unmatched->pdata[j], candidate, kind->identity)) {
                g_ptr_array_remove_index(unmatched, j);
                break;
            }
        }
    }
    return unmatched;
}

static void add_note(GPtrArray *notes, xmlNode *device, const struct kind *kind, const char *what)
{
    g_autofree char *name = xml_text(device, kind->name);
    g_autofree char *path = xml_text(device, "source/@file | self::disk/source/@dev");

    lines_add(notes, "The %s %s%s%s%s %s.", (const char *)device->name, name ?: "device",
              path ? " (" : "", path ?: "", path ? ")" : "", what);
}

static void remove_extra(xmlNode *defined, xmlNode *present, const struct kind *kind,
                         GPtrArray *notes)
{
    g_autoptr(GPtrArray) extra = find_unmatched(defined, present, kind);

    FOR_EACH (xmlNode, device, extra) {
        add_note(notes, device, kind,
                 "is not in the checkpoint, and has been removed from the definition");
        xml_remove(device, ".");
    }
}

/* Gives up a slot, or a place in the boot order, that something in the definition has taken. */
static void drop_if_taken(xmlNode *device, const char *child, xmlNode *defined, const char *rivals)
{
    xmlNode *wanted = xml_find(device, child);

    XML_FOR_EACH (taken, wanted ? defined : NULL, rivals) {
        if (are_alike(wanted, taken, "@*")) {
            xml_remove(device, child);
            return;
        }
    }
}

static void add_missing(xmlNode *defined, xmlNode *present, const struct kind *kind,
                        GPtrArray *notes)
{
    g_autoptr(GPtrArray) missing = find_unmatched(present, defined, kind);

    FOR_EACH (xmlNode, absent, missing) {
        xmlNode *device = xmlDocCopyNode(absent, defined->doc, 1);

        drop_if_taken(device, "address[@type = 'pci']", defined, "*/address");
        drop_if_taken(device, "boot", defined, "*/boot");
        if (xml_find(defined, "/domain/os/boot")) {
            xml_remove(device, "boot");
        }
        xmlAddChild(defined, device);
        add_note(notes, device, kind,
                 "is in the checkpoint, and has been put back in the definition");
    }
}

static void copy_storage(xmlNode *to, xmlNode *from)
{
    g_autofree char *format = xml_text(from, "driver/@type");
    xmlNode *driver = xml_find(to, "driver");

    xml_remove(to, "source | backingStore");
    xml_set(to, "type", "file");
    XML_FOR_EACH (part, from, "driver | source | backingStore") {
        if (driver && xml_find(part, "self::driver")) {
            xml_set(driver, "type", format);
        } else {
            xmlAddChild(to, xmlDocCopyNode(part, to->doc, 1));
        }
    }
}

void hardware_match(xmlDoc *definition, xmlDoc *machine, const GPtrArray *disks, GPtrArray *notes)
{
    xmlNode *defined = xml_find(definition, "/domain/devices");
    xmlNode *present = xml_find(machine, "/domain/devices");

    if (!defined || !present) {
        return;
    }
    for (size_t i = 0; i < G_N_ELEMENTS(kinds); i++) {
        remove_extra(defined, present, &kinds[i], notes);
    }
    add_missing(defined, present, &controllers, notes);
    for (size_t i = 0; i < G_N_ELEMENTS(kinds); i++) {
        add_missing(defined, present, &kinds[i], notes);
    }
    FOR_EACH (const struct halite_disk, disk, disks) {
        copy_storage(disk_element(definition, disk->target), disk_element(machine, disk->target));
    }
}
