/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The disks of a checkpoint. Each writable disk is frozen at the instant and is never written
 * again: the running guest, the checkpoint and every restore each get a qcow2 overlay on it.
 */
#ifndef HALITE_VIRT_DISKS_H
#define HALITE_VIRT_DISKS_H

#include "halite/disk/overlay.h"
#include "halite/virt/chain.h"

/* Fails if a writable disk of the domain, running or not, could not be frozen. */
bool disks_check_freezable(virConnect *connection, xmlDoc *doc, struct halite_error *err);

/*
 * The writable disks of a domain, but for the targets in `skipped`, which ends with NULL or is.
 * Each has only its top layer. Fails if one of them cannot be frozen.
 */
GPtrArray *disks_of_domain(virDomain *domain, xmlDoc *doc, const char *const *skipped,
                           struct halite_error *err);

/* Waits until no disk of the domain is still being fetched. */
bool disks_await_fetch(virDomain *domain, struct halite_error *err);

/* NULL if none has this target. */
const struct halite_disk *disks_find(const GPtrArray *disks, const char *target);

/* Writes back what the host has cached, so that little is left to flush in the pause. */
void disks_flush(const GPtrArray *disks);

/*
 * Moves the domain onto the live overlays, all or none. If it `quiesces`, libvirt has the guest
 * agent freeze the file systems for that moment, and thaws them even if the caller dies.
 */
bool disks_freeze(virDomain *domain, xmlDoc *live, const GPtrArray *disks, bool quiesces,
                  struct halite_error *err);
/* Whether each disk of `live` is now its overlay, directly on what was to be frozen. */
bool disks_are_frozen(virConnect *connection, xmlDoc *live, const GPtrArray *disks);

#endif
