/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The cookie of a checkpoint: the part of a save file's header that libvirt keeps for itself, and
 * where it ignores what it does not know. The list of frozen disks goes here, and not into the
 * domain's XML, so that a later save of the restored domain is not taken for a checkpoint.
 *
 *   <cookie>
 *     <cpu>...</cpu>
 *     <halite:checkpoint xmlns:halite="urn:halite:libvirt:1" created="RFC 3339">
 *       <halite:disk target="vda" capacity="BYTES" stamp="STAMP" digest="DIGEST">
 *         <halite:backing file="PATH" stamp="STAMP"/>
 *
 * Older files have no `created` and no `digest`.
 */
#ifndef HALITE_OPS_HISTORY_COOKIE_H
#define HALITE_OPS_HISTORY_COOKIE_H

#include "halite/catalogue/entries.h"
#include "halite/virt/disks.h"
#include "halite/virt/save-file.h"

/* Exports a checkpoint of the running domain `live`. */
char *cookie_format(const struct halite_checkpoint *checkpoint, xmlDoc *live);
/* Gives a <halite:disk> the digest and the stamps of a disk. */
void cookie_set_disk(xmlNode *entry, const struct halite_disk *disk);

bool cookie_is_checkpoint(xmlDoc *cookie);

/* Adds the disks that the file records, and its date if it has one. Looks at no disk. */
bool cookie_read(xmlDoc *cookie, xmlDoc *domain, struct halite_checkpoint *checkpoint,
                 struct halite_error *err);

/* The same, with its state. Unless the disks are trusted, they must be unchanged. */
bool cookie_import(const struct save_file *file, bool trusts_disks,
                   struct halite_checkpoint *checkpoint, struct halite_error *err);

#endif
