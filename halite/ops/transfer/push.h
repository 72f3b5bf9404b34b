/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Sends one checkpoint to a remote. */
#ifndef HALITE_OPS_TRANSFER_PUSH_H
#define HALITE_OPS_TRANSFER_PUSH_H

#include "halite/ops/transfer/location.h"
#include "halite/ops/transfer/operand.h"

/*
 * The operand is a checkpoint with a name and a date. One of that name that is not this one is
 * replaced only if the transfer resends. Nothing appears unless it is whole and as it was taken.
 */
bool push_checkpoint(struct location *location, virConnect *connection,
                     const struct operand *operand, struct halite_error *err);

#endif
