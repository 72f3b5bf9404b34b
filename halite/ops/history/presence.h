/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Looks for the files of a checkpoint in the catalogue. */
#ifndef HALITE_OPS_HISTORY_PRESENCE_H
#define HALITE_OPS_HISTORY_PRESENCE_H

#include "halite/catalogue/catalogue.h"
#include "halite/virt/connection.h"

/* Whether all the files are there that a restore needs. It reads none of their data. */
bool checkpoint_check_presence(virConnect *connection, const struct halite_catalogue *catalogue,
                               const struct halite_checkpoint *checkpoint,
                               struct halite_error *err);

#endif
