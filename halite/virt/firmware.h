/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A machine's UEFI variables and TPM state. Both are in its image, and loading that overwrites
 * their files, which have no overlays to protect them.
 */
#ifndef HALITE_VIRT_FIRMWARE_H
#define HALITE_VIRT_FIRMWARE_H

#include "halite/catalogue/image-file.h"
#include "halite/virt/save-file.h"

/* The path of the file with the UEFI variables: a flash chip's contents, or QEMU's JSON. */
#define VARSTORE_FILE "/domain/os/varstore/@path"
#define VARIABLES_FILE                                                                             \
    "/domain/os/nvram[not(source)][text()] | /domain/os/nvram/source/@file | " VARSTORE_FILE

/*
 * Reads and writes them for a domain that is shut off, as JSON that names no place on this host:
 * "variables" in base64, and "tpm", which maps relative paths to base64, or to null for a
 * directory.
 */
char *firmware_export(virConnect *connection, xmlDoc *doc, struct halite_error *err);
bool firmware_import(virConnect *connection, xmlDoc *doc, const char *text,
                     struct halite_error *err);

/* Whether the machine has UEFI variables, and their file is not there. */
bool firmware_lacks_variables(xmlDoc *doc);

/*
 * Writes the image's UEFI variables, if it has any, to their file. QEMU does that only once the
 * guest runs. A <varstore> it fills as it loads the image, so that file is only made. The domain
 * must be shut off.
 */
bool firmware_write_variables(const struct save_file *file, const struct image_file *image,
                              struct halite_error *err);

#endif
