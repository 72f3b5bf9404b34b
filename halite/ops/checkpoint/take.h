/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Takes a checkpoint into the catalogue, of a domain that is running, paused or shut off. */
#ifndef HALITE_OPS_CHECKPOINT_TAKE_H
#define HALITE_OPS_CHECKPOINT_TAKE_H

#include "halite/ops/checkpoint/capture.h"
#include "halite/ops/history/history.h"
#include "halite/ops/history/request.h"

/* Sets h->checkpoint. The result has no figures if the domain is shut off. */
struct capture *history_take(struct history *h, const struct domain_request *request,
                             struct halite_error *err);

/* An entry with the request's name, or one from the time; not yet added. */
struct halite_checkpoint *history_new_entry(const struct history *h,
                                            const struct domain_request *request,
                                            uint64_t created_us, struct halite_error *err);

#endif
