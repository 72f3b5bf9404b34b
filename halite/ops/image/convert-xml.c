/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/image/convert-xml.h"

#include "halite/virt/definition.h"
#include "halite/virt/emulator.h"

bool saved_xml_update(struct halite_libvirt_header *header, bool for_halite,
                      struct halite_error *err)
{
    g_autoptr(xmlDoc) doc = xml_parse(header->xml, err);
    g_autofree char *emulator = NULL;

    if (!doc) {
        return false;
    }
    if (definition_has_halite(doc) == for_halite) {
        return true;
    }
    if (!for_halite) {
        definition_remove_halite(doc);
    } else if ((emulator = emulator_find(err))) {
        definition_add_halite(doc, emulator);
    } else {
        return halite_fail(err, HALITE_INVALID, "cannot find " HALITE_QEMU "; install it first");
    }
    /* GLib allocates with malloc(). */
    free(header->xml);
    header->xml = xml_format(doc);
    return true;
}

void saved_xml_advise(const struct halite_libvirt_header *header, bool for_halite)
{
    struct halite_error err;
    g_autoptr(xmlDoc) doc = xml_parse(header->xml, &err);

    if (doc && definition_has_halite(doc) != for_halite) {
        progress_note("the file's XML still names %s; --update-xml changes that",
                      for_halite ? "a stock QEMU, which cannot restore it" : "Halite's QEMU");
    }
}
