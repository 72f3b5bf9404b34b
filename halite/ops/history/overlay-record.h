/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Puts an overlay that no catalogue claims on the host's record; see store/overlays.h. */
#ifndef HALITE_OPS_HISTORY_OVERLAY_RECORD_H
#define HALITE_OPS_HISTORY_OVERLAY_RECORD_H

#include "halite/virt/connection.h"

/* Checkpoint files need no access to the catalogues, so a user who has none goes without. */
bool overlay_record(virConnect *connection, const char *path, const char *backing,
                    struct halite_error *err);

#endif
