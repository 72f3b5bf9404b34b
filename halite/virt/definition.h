/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Halite in a domain's XML: our QEMU as the emulator, the halite object on its command line, and
 * a note in the metadata of the emulator that was there before.
 */
#ifndef HALITE_VIRT_DEFINITION_H
#define HALITE_VIRT_DEFINITION_H

#include "halite/virt/xml.h"

#define HALITE_QEMU "qemu-system-x86_64-halite"

bool definition_has_halite(xmlDoc *doc);

/* Adding twice only changes the emulator. */
void definition_add_halite(xmlDoc *doc, const char *emulator);
void definition_remove_halite(xmlDoc *doc);

/* Properties of the halite object, for values that need no quoting. NULL is no value. */
char *definition_get_property(xmlDoc *doc, const char *name);
void definition_set_property(xmlDoc *doc, const char *name, const char *value);

#endif
