/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Deletes checkpoints from a catalogue or a remote, and frees the space that nothing else needs. */
#ifndef HALITE_OPS_CATALOGUE_DELETE_H
#define HALITE_OPS_CATALOGUE_DELETE_H

#include "halite/catalogue/retention.h"
#include "halite/ops/transfer/delete.h"

/*
 * Both set *result, which is as in halite-delete(1), once the checkpoints are gone, even if freeing
 * their space then fails. This one takes [URL/]DOMAIN@NAME, up to a NULL, and checks all before it
 * deletes any.
 */
bool delete_checkpoints(const struct delete_request *request, char **operands, json_object **result,
                        struct halite_error *err);
/* Takes DOMAIN[@PATTERN] or URL[/DOMAIN@PATTERN], and the counts of halite_retention_expired(). */
bool prune_checkpoints(const struct delete_request *request, const char *operand,
                       const uint32_t keep[static HALITE_RETENTION_RULES], json_object **result,
                       struct halite_error *err);

#endif
