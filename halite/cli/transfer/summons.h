/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Makes a pushed checkpoint ready for a command that works on the catalogue. */
#ifndef HALITE_TRANSFER_SUMMONS_H
#define HALITE_TRANSFER_SUMMONS_H

#include "halite/cli/domain/options.h"
#include "halite/cli/history/return.h"

/* Pulls the checkpoint that `url` names. Returns its catalogue, open for a change, with that named.
 */
struct history *summon(const struct domain_request *request, const char *url,
                       struct halite_error *err);

/*
 * The same, and then history_return(). From a bucket, memory stays there if it can, and a fetcher
 * brings it to the guest. Sets *history even if only the return fails.
 */
GPtrArray *summon_and_return(const struct domain_request *request, struct revert_request wishes,
                             struct history **history, struct halite_error *err);

/* Gives a QEMU the rest of its memory from a pushed checkpoint, as direct_recover() from a file. */
bool summon_memory(const struct domain_request *request, const char *url, pid_t pid,
                   struct halite_error *err);

#endif
