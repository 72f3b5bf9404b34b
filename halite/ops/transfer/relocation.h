/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What of a domain's XML travels as data, and how that XML is made to fit the host it comes to. */
#ifndef HALITE_OPS_TRANSFER_RELOCATION_H
#define HALITE_OPS_TRANSFER_RELOCATION_H

#include "halite/ops/history/history.h"
#include "halite/remote/manifest.h"

/* The texts of a manifest, beside HALITE_DEFINITION_FILE and HALITE_FIRMWARE_FILE. */
#define MACHINE_TEXT "machine.xml"
#define CPU_TEXT "cpu.xml"

#define MEDIA DISKS_WITH_SOURCE "[readonly]"
/* What a manifest calls a read-only <disk>; NULL if it is no file or volume. */
char *medium_name(xmlNode *element);

/* The nodes that name a file to boot from, but for firmware that each host has from its packages.
 */
GPtrArray *find_boot_files(xmlDoc *doc);

struct relocation {
    const struct history *history;
    const struct halite_manifest *manifest;
    const GPtrArray *disks; /* This host's, for the manifest's. */
    bool is_trusted;
    GPtrArray *notes; /* Gets a line for each console that is moved. */
};

/* Gives the XML this host's paths, and marks them as accepted. It makes only directories.
 */
bool relocate(const struct relocation *relocation, xmlDoc *doc, struct halite_error *err);

#endif
