/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Restores a pushed checkpoint. From a bucket, the guest runs while its memory is fetched. */
#ifndef HALITE_OPS_TRANSFER_RESTORE_H
#define HALITE_OPS_TRANSFER_RESTORE_H

#include "halite/ops/restore/return.h"
#include "halite/ops/transfer/pull.h"

/* Pulls it, and then does as history_return(). Sets *history even if only that fails. */
GPtrArray *restore_from_remote(const char *uri, const char *url, const struct pull_options *options,
                               struct revert_request request, struct history **history,
                               struct halite_error *err);

#endif
