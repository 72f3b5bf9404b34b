/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The cookie of a checkpoint: the part of a save file's header that libvirt keeps for itself, and
 * where it ignores what it does not know. The list of frozen disks goes here, and not into the
 * domain's XML, so that a later save of the restored domain is not taken for a checkpoint.
 *
 *   <cookie>
 *     <cpu>...</cpu>
 *     <halite:checkpoint xmlns:halite="urn:halite:libvirt:1">
 *       <halite:disk target="vda" capacity="BYTES" stamp="STAMP">
 *         <halite:backing file="PATH" stamp="STAMP"/>
 */
#ifndef HALITE_DOMAIN_COOKIE_H
#define HALITE_DOMAIN_COOKIE_H

#include "halite/cli/domain/disks.h"

/* Stamps the disks as they are now. */
char *cookie_format(xmlDoc *live, const GPtrArray *disks);

bool cookie_is_checkpoint(xmlDoc *cookie);

/* The frozen disks, at the paths that `domain` gives. Unless trusted, they must be unchanged. */
GPtrArray *cookie_disks(xmlDoc *cookie, xmlDoc *domain, bool trusted, struct halite_error *err);

#endif
