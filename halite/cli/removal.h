/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite delete and halite prune, for pushed checkpoints. */
#ifndef HALITE_CLI_REMOVAL_H
#define HALITE_CLI_REMOVAL_H

#include "halite/ops/history/request.h"

bool removal_delete(const struct domain_request *request, struct halite_error *err);
bool removal_prune(const struct domain_request *request, struct halite_error *err);

#endif
