/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Goes through what libvirt keeps: domains, their snapshots, and storage pools. */
#ifndef HALITE_VIRT_INVENTORY_H
#define HALITE_VIRT_INVENTORY_H

#include "halite/virt/xml.h"

/* An array of virDomain, running or not. */
GPtrArray *virt_list_domains(virConnect *connection, struct halite_error *err);

/* `reason` says, in words that follow "because", who needs the files that the XML names. */
typedef bool virt_xml_fn(void *opaque, const char *xml, const char *reason,
                         struct halite_error *err);

/*
 * Visits every domain's snapshots, live XML, definition and managed save; of the domain with the
 * UUID `skipped`, which may be NULL, only the snapshots. Fails if it may have missed any.
 */
bool virt_for_each_xml(virConnect *connection, const char *skipped, virt_xml_fn *visit,
                       void *opaque, struct halite_error *err);

/* An array of xmlDoc, one for each storage pool. */
GPtrArray *virt_list_pools(virConnect *connection, struct halite_error *err);

/*
 * Fails if the domain has an internal snapshot. Reverting to one writes to the image that holds it,
 * and it is out of reach once the domain has left that image.
 */
bool check_no_internal_snapshot(virDomain *domain, struct halite_error *err);

#endif
