/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The checkpoints that a remote has. Each is known by a label, which is DOMAIN@NAME. */
#ifndef HALITE_TRANSFER_REFERENCES_H
#define HALITE_TRANSFER_REFERENCES_H

#include "halite/store/transfer/manifest.h"

char *halite_manifest_label(const struct halite_manifest *manifest);

/* Sorted: those of a domain, or all if it is NULL. */
GPtrArray *halite_references_list(struct halite_transfer *transfer, const char *domain,
                                  struct halite_error *err);

/* Fails with os_errno ENOENT if there is no such checkpoint. */
struct halite_manifest *halite_reference_read(struct halite_transfer *transfer, const char *label,
                                              struct halite_error *err);

/* Makes the checkpoint appear, so all its parts must have been sent. */
bool halite_reference_write(struct halite_transfer *transfer,
                            const struct halite_manifest *manifest, struct halite_error *err);

#endif
