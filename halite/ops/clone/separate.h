/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Restores a checkpoint as another domain, beside the original. On the host it has all of its own,
 * as a clone does. Inside, the guest is what it was, so its network links are down.
 */
#ifndef HALITE_OPS_CLONE_SEPARATE_H
#define HALITE_OPS_CLONE_SEPARATE_H

#include "halite/ops/restore/restore.h"
#include "halite/ops/transfer/pull.h"

/* `source` is DOMAIN@NAME, a URL or a checkpoint file. A failure leaves no domain. */
struct restore_result *restore_separately(const struct restore_request *request, const char *source,
                                          const char *name, const struct pull_options *pull,
                                          struct halite_error *err);

#endif
