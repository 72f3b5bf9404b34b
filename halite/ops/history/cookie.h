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
#include "halite/disk/check.h"
#include "halite/virt/disks.h"

/* Gives each frozen disk its digest. */
bool cookie_digest_disks(xmlDoc *live, const GPtrArray *disks, struct halite_error *err);

/* Stamps the disks as they are now. */
char *cookie_format(xmlDoc *live, const GPtrArray *disks);

bool cookie_is_checkpoint(xmlDoc *cookie);

/* Adds the disks that the file records, and its date if it has one. Looks at no disk. */
bool cookie_read(xmlDoc *cookie, xmlDoc *domain, struct halite_checkpoint *checkpoint,
                 struct halite_error *err);

/* The frozen disks, at the paths that `domain` gives. Unless trusted, they must be unchanged. */
GPtrArray *cookie_disks(xmlDoc *cookie, xmlDoc *domain, bool trusted, struct halite_error *err);

#endif
