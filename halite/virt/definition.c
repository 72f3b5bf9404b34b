/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/definition.h"

#define EMULATOR "/domain/devices/emulator"
#define NOTE "/domain/metadata/halite:enabled"
#define COMMAND_LINE "/domain/qemu:commandline"
#define OBJECT                                                                                     \
    COMMAND_LINE "/qemu:arg[starts-with(@value, 'halite,')]"                                       \
                 "[preceding-sibling::qemu:arg[1]/@value = '-object']"

bool definition_has_halite(xmlDoc *doc)
{
    return xml_find(doc, OBJECT);
}

static xmlNode *find_or_add(xmlNode *parent, const char *name)
{
    xmlNode *node = xml_find(parent, name);

    return node ? node : xml_add(parent, name, NULL);
}

static void set_emulator(xmlDoc *doc, const char *path)
{
    xml_remove(doc, EMULATOR);
    if (path) {
        xmlNewTextChild(find_or_add(xmlDocGetRootElement(doc), "devices"), NULL,
                        BAD_CAST "emulator", BAD_CAST path);
    }
}

static void note_emulators(xmlDoc *doc, const char *emulator)
{
    g_autofree char *current = xml_text(doc, EMULATOR);
    g_autofree char *ours = xml_text(doc, NOTE "/@emulator");
    xmlNode *note = xml_find(doc, NOTE);

    if (!note) {
        note = xml_add(find_or_add(xmlDocGetRootElement(doc), "metadata"), "enabled", NULL);
        xml_set_namespace(note, "halite", XML_NS_HALITE);
    }
    if (current && g_strcmp0(current, ours) != 0) {
        xml_set(note, "previous-emulator", current);
    }
    xml_set(note, "emulator", emulator);
}

void definition_add_halite(xmlDoc *doc, const char *emulator)
{
    note_emulators(doc, emulator);
    set_emulator(doc, emulator);
    if (definition_has_halite(doc)) {
        return;
    }
    xmlNode *line = xml_find(doc, COMMAND_LINE);

    if (!line) {
        /* libvirt looks for its extensions among the namespaces of the root. */
        xmlNode *root = xmlDocGetRootElement(doc);
        xmlNs *qemu = xmlSearchNsByHref(doc, root, BAD_CAST XML_NS_QEMU);

        line = xml_add(root, "commandline", NULL);
        xmlSetNs(line, qemu ? qemu : xmlNewNs(root, BAD_CAST XML_NS_QEMU, BAD_CAST "qemu"));
    }
    xml_add(line, "arg", "value", "-object", NULL);
    xml_add(line, "arg", "value", "halite,id=halite", NULL);
}

void definition_remove_halite(xmlDoc *doc)
{
    g_autofree char *current = xml_text(doc, EMULATOR);
    g_autofree char *ours = xml_text(doc, NOTE "/@emulator");
    g_autofree char *previous = xml_text(doc, NOTE "/@previous-emulator");

    /* An emulator that the user has chosen since stays. */
    if (ours && g_strcmp0(current, ours) == 0) {
        set_emulator(doc, previous);
    }
    xml_remove(doc, OBJECT "/preceding-sibling::qemu:arg[1] | " OBJECT " | " NOTE);
    xml_remove(doc, COMMAND_LINE "[not(*)] | /domain/metadata[not(*)]");
}

/* Group 1 is the value. In QEMU's syntax, a doubled comma is part of one. */
static GRegex *property_pattern(const char *name)
{
    g_autofree char *pattern = g_strdup_printf("(?<!,),%s=((?:[^,]|,,)*)", name);

    return g_regex_new(pattern, 0, 0, NULL);
}

char *definition_get_property(xmlDoc *doc, const char *name)
{
    g_autofree char *object = xml_text(doc, OBJECT "/@value");
    g_autoptr(GRegex) pattern = property_pattern(name);
    g_autoptr(GMatchInfo) match = NULL;

    return object && g_regex_match(pattern, object, 0, &match) ? g_match_info_fetch(match, 1)
                                                               : NULL;
}

void definition_set_property(xmlDoc *doc, const char *name, const char *value)
{
    if (!value) {
        return;
    }
    g_autofree char *object = xml_text(doc, OBJECT "/@value");
    g_autoptr(GRegex) pattern = property_pattern(name);
    g_autofree char *others = g_regex_replace_literal(pattern, object, -1, 0, "", 0, NULL);
    g_autofree char *changed = g_strdup_printf("%s,%s=%s", others, name, value);

    xml_set(xml_find(doc, OBJECT), "value", changed);
}
