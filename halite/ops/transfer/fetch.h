/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Makes a pushed checkpoint ready for a command that works on the catalogue. */
#ifndef HALITE_OPS_TRANSFER_FETCH_H
#define HALITE_OPS_TRANSFER_FETCH_H

#include "halite/ops/history/request.h"
#include "halite/ops/restore/return.h"

/* Pulls the checkpoint that `url` names. Returns its catalogue, open for a change, with that named.
 */
struct history *fetch_checkpoint(const struct domain_request *request, const char *url,
                                 struct halite_error *err);

/*
 * The same, and then history_return(). From a bucket, memory stays there if it can, and a fetcher
 * brings it to the guest. Sets *history even if only the return fails.
 */
GPtrArray *fetch_and_restore(const struct domain_request *request, struct revert_request wishes,
                             struct history **history, struct halite_error *err);

/* Gives a QEMU the rest of its memory from a pushed checkpoint, as restore_socket_recover() from a
 * file. */
bool fetch_memory(const struct domain_request *request, const char *url, pid_t pid,
                  struct halite_error *err);

#endif
