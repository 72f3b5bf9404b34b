/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite list URL */
#ifndef HALITE_CLI_LIST_REMOTE_H
#define HALITE_CLI_LIST_REMOTE_H

#include "halite/ops/history/request.h"

bool inventory_list(const struct domain_request *request, struct halite_error *err);

#endif
