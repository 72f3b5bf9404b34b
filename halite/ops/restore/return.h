/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Returns a domain to a checkpoint of its catalogue. */
#ifndef HALITE_OPS_RESTORE_RETURN_H
#define HALITE_OPS_RESTORE_RETURN_H

#include "halite/disk/check.h"
#include "halite/ops/history/history.h"
#include "halite/ops/restore/revert.h"

/*
 * As revert(), to h->checkpoint. It fills in the file, and the catalogue's part of the request.
 * The state that the domain leaves becomes h->kept, unless the request is forced and verified.
 */
GPtrArray *history_return(struct history *h, struct revert_request request,
                          struct halite_error *err);
/* The same, to the request's checkpoint file. */
GPtrArray *history_return_to_file(struct history *h, struct revert_request request,
                                  struct halite_error *err);

/*
 * Checks the frozen disks of h->checkpoint and adds them to `disks`. In the file's XML, each
 * becomes an overlay on its chain, with a name in the right directory and no file.
 */
bool history_cover_disks(const struct history *h, struct save_file *file, GPtrArray *disks,
                         enum disk_check how, struct halite_error *err);

#endif
