/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The checkpoints that a remote has. Each is known by a label, which is DOMAIN@NAME. */
#ifndef HALITE_TRANSFER_REFERENCES_H
#define HALITE_TRANSFER_REFERENCES_H

#include "halite/store/transfer/locks.h"
#include "halite/store/transfer/manifest.h"

#define HALITE_REFERENCES "checkpoints"

char *halite_manifest_label(const struct halite_manifest *manifest);

/* Sorted: those of a domain, or all if it is NULL. */
GPtrArray *halite_references_list(struct halite_transfer *transfer, const char *domain,
                                  struct halite_error *err);

/* Fails with os_errno ENOENT if there is no such checkpoint. */
struct halite_manifest *halite_reference_read(struct halite_transfer *transfer, const char *label,
                                              struct halite_error *err);

/* Those that can be read, oldest first. `report`, unless it is NULL, hears of the others. */
GPtrArray *halite_references_read(struct halite_transfer *transfer, const GPtrArray *labels,
                                  int (*report)(const struct halite_error *failure));

/* Makes the checkpoint appear, so all its parts must have been sent, under this lock. */
bool halite_reference_write(struct halite_transfer *transfer, struct halite_lock *lock,
                            const struct halite_manifest *manifest, struct halite_error *err);

/* Its objects stay until a sweep. */
bool halite_reference_remove(struct halite_transfer *transfer, const char *label,
                             struct halite_error *err);

#endif
