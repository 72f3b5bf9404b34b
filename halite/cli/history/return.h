/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Returns a domain to a checkpoint of its catalogue. */
#ifndef HALITE_HISTORY_RETURN_H
#define HALITE_HISTORY_RETURN_H

#include "halite/cli/domain/revert.h"
#include "halite/cli/history/subject.h"

/* As revert(), to h->checkpoint. It fills in the file, and the catalogue's part of the request. */
GPtrArray *history_return(struct history *h, struct revert_request request,
                          struct halite_error *err);

#endif
