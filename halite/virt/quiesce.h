/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A snapshot for which the guest agent flushes and freezes the guest's file systems. */
#ifndef HALITE_VIRT_QUIESCE_H
#define HALITE_VIRT_QUIESCE_H

#include "halite/virt/disks.h"

/* Fails unless the agent answers, and no other program has frozen the guest. */
bool quiesce_check(virDomain *domain, xmlDoc *live, struct halite_error *err);

/* As disks_freeze(). After a failure it thaws the guest, or says that it could not. */
bool quiesce_and_snapshot(virDomain *domain, xmlDoc *live, const GPtrArray *disks,
                          bool *may_be_frozen, struct halite_error *err);
/* It does no harm to a guest that is not frozen. */
bool quiesce_thaw(virDomain *domain, struct halite_error *err);

#endif
