/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What a clone's metadata says of it. libvirt keeps one element for each namespace, so this has its
 * own. `domain` and `checkpoint` are the template's UUID and id, if it is in the catalogue.
 *
 *   <clone:clone xmlns:clone="urn:halite:clone:1" template="web@warm" domain="" checkpoint="">
 *     <clone:link mac="MAC"/>    for each link that is down until the guest has that MAC
 *
 * Until the clone is next started, it also has agent="KIND": what its template's agent was good
 * for.
 */
#ifndef HALITE_VIRT_CLONE_METADATA_H
#define HALITE_VIRT_CLONE_METADATA_H

#include "halite/virt/xml.h"

#define CLONE_MARK "/domain/metadata/clone:clone"

/* Replaces any that the machine has. `domain` and `checkpoint` may be NULL. */
void mark_set(xmlDoc *doc, const char *label, const char *domain, const char *checkpoint);
void mark_add_link(xmlDoc *doc, const char *mac);

/* The <interface> elements whose links are marked, and still down. */
GPtrArray *mark_find_links(xmlDoc *doc);

#endif
