/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * libvirt's schema grows, so the rules say what is harmless: the kinds of device and of back end
 * that stay inside QEMU, and the few places where a slash is not part of a path.
 */
#include "halite/virt/host-resources.h"

#define AMONG(value, words) "contains(' " words " ', concat(' ', " value ", ' '))"
#define SETTING "/domain/*[not(" AMONG("name()", "metadata title description") ")]"
#define WITHIN SETTING "/descendant-or-self::*"
#define DEVICE "/domain/devices/*"
#define BACK_END_NOT_AMONG(device, type, words)                                                    \
    DEVICE "[" AMONG("name()", device) "][" type "[not(" AMONG(".", words) ")]]"

#define HARMLESS_DEVICES                                                                           \
    "emulator disk controller interface serial parallel console channel redirdev redirfilter "     \
    "smartcard input graphics video sound audio memballoon rng watchdog panic tpm hub iommu "      \
    "vsock memory"
#define PLACE_NAMES "path file dir dev socket evdev template rendernode secret emulator"

static const char *const rules[] = {
    /* Such as QEMU's arguments. In places libvirt reads a name whatever its namespace. */
    SETTING "[namespace-uri()]/*",
    WITHIN "[namespace-uri()][parent::*/parent::*][not(parent::*[namespace-uri()])]",
    WITHIN "/@*[namespace-uri()]",
    DEVICE "[not(" AMONG("name()", HARMLESS_DEVICES) ")]",
    DEVICE "[self::disk]/*[" AMONG(
        "name()",
        "source backingStore mirror auth") "][* or "
                                           "@*[name() != 'index'][name() != 'startupPolicy']]",
    BACK_END_NOT_AMONG("serial parallel console channel redirdev smartcard", "@type",
                       "null vc pty file unix spicevmc spiceport qemu-vdagent"),
    BACK_END_NOT_AMONG("smartcard", "@mode", "passthrough"),
    BACK_END_NOT_AMONG("interface", "@type", "network bridge user null"),
    BACK_END_NOT_AMONG("interface", ".//actual/@type", "network bridge"),
    BACK_END_NOT_AMONG("graphics", "@type", "vnc spice"),
    BACK_END_NOT_AMONG("audio", "@type", "none spice"),
    BACK_END_NOT_AMONG("input", "@type", "mouse tablet keyboard"),
    BACK_END_NOT_AMONG("tpm", "backend/@type", "emulator"),
    BACK_END_NOT_AMONG("rng", "backend/@model", "random builtin"),
    WITHIN "[" AMONG("name()", "seclabel secret portForward bootloader") "]",
    "/domain/os/*[" AMONG("name()", "kernel initrd dtb shim loader nvram varstore") "][node()]",
    "/domain/os/acpi/table",
    WITHIN "[" AMONG("name()", PLACE_NAMES) "]",
    WITHIN "/@*[" AMONG("name()", PLACE_NAMES) "][name() != 'dev' or not(parent::target or "
                                               "parent::boot or parent::guest)]",
    WITHIN "/@*[contains(., '/')][not(" AMONG("name()", "passwd timezone") ")]",
    WITHIN "[text()[contains(., '/')]][not(" AMONG(
        "name()", "cmdline entry serial vendor product") ")]"
                                                         "[not(self::partition and . = '/machine')]"
                                                         "[not(self::backend and (. = "
                                                         "'/dev/urandom' or . = '/dev/random'))]",
};

static char accepted;

void host_resource_accept(xmlNode *node)
{
    if (node) {
        node->_private = &accepted;
    }
}

bool host_resource_is_accepted(const xmlNode *node)
{
    return node->_private == &accepted;
}

static bool is_within(const xmlNode *node, GHashTable *listed)
{
    for (; node; node = node->parent) {
        if (host_resource_is_accepted(node) || g_hash_table_contains(listed, node)) {
            return true;
        }
    }
    return false;
}

/* Such as: devices/serial: <source mode="connect" path="/run/x"/> */
static char *describe(xmlNode *node)
{
    xmlNode *element = node->type == XML_ELEMENT_NODE ? node : node->parent;
    xmlBuffer *buffer = xmlBufferCreate();

    xmlNodeDump(buffer, node->doc, element, 0, 0);
    g_autoptr(GRegex) spaces = g_regex_new("\\s+", 0, 0, NULL);
    g_autofree char *text = g_regex_replace_literal(spaces, (const char *)xmlBufferContent(buffer),
                                                    -1, 0, " ", 0, NULL);

    xmlBufferFree(buffer);
    return g_strdup_printf("in <%s>: %s", element->parent->name, text);
}

void host_resources_list(xmlDoc *doc, GPtrArray *lines)
{
    g_autoptr(GHashTable) listed = g_hash_table_new(NULL, NULL);
    g_autoptr(GHashTable) said = g_hash_table_new(g_str_hash, g_str_equal);

    FOR_EACH (char, line, lines) {
        g_hash_table_add(said, line);
    }
    for (size_t i = 0; i < G_N_ELEMENTS(rules); i++) {
        XML_FOR_EACH (node, doc, rules[i]) {
            g_autofree char *line = is_within(node, listed) ? NULL : describe(node);

            if (line) {
                g_hash_table_add(listed, node->type == XML_ELEMENT_NODE ? node : node->parent);
            }
            if (line && !g_hash_table_contains(said, line)) {
                g_hash_table_add(said, line);
                g_ptr_array_add(lines, g_steal_pointer(&line));
            }
        }
    }
}
