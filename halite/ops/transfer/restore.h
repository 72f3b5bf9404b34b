/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Restores a pushed checkpoint. From a bucket, the guest runs while its memory is fetched. */
#ifndef HALITE_OPS_TRANSFER_RESTORE_H
#define HALITE_OPS_TRANSFER_RESTORE_H

#include "halite/ops/restore/restore.h"
#include "halite/ops/transfer/pull.h"

/* Pulls it, and then does as restore_checkpoint(). */
struct restore_result *restore_from_remote(const struct restore_request *request, const char *url,
                                           const struct pull_options *options,
                                           struct halite_error *err);

#endif
