/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The checkpoints that a remote has. Each is known by a label, which is DOMAIN@NAME. */
#ifndef HALITE_REMOTE_REFERENCES_H
#define HALITE_REMOTE_REFERENCES_H

#include "halite/remote/locks.h"
#include "halite/remote/manifest.h"

#define HALITE_REFERENCES "checkpoints"

char *halite_manifest_label(const struct halite_manifest *manifest);

/* Sorted: those of a domain, or all if it is NULL. */
GPtrArray *halite_references_list(struct halite_transfer *transfer, const char *domain,
                                  struct halite_error *err);

/* The keys of what else is among them, as a Mac or a syncing program leaves. */
GPtrArray *halite_references_list_strays(struct halite_transfer *transfer,
                                         struct halite_error *err);

/* Only the reference, by its label or by its key. */
bool halite_reference_get(struct halite_transfer *transfer, const char *label,
                          struct halite_reference *reference, struct halite_error *err);
bool halite_reference_get_key(struct halite_transfer *transfer, const char *key,
                              struct halite_reference *reference, struct halite_error *err);
/* All zeros if the remote does not say. */
struct halite_stored halite_reference_stat(struct halite_transfer *transfer, const char *label);

/* Fails with os_errno ENOENT if there is no such checkpoint. */
struct halite_manifest *halite_reference_read(struct halite_transfer *transfer, const char *label,
                                              struct halite_error *err);

/* Those that can be read, oldest first. `report`, unless it is NULL, hears of the others. */
GPtrArray *halite_references_read(struct halite_transfer *transfer, const GPtrArray *labels,
                                  int (*report)(const struct halite_error *failure));

/* These two take the index's lock. Objects stay until a sweep. */
bool halite_reference_put(struct halite_transfer *transfer, const char *label,
                          const struct halite_object *manifest, struct halite_error *err);
bool halite_reference_remove(struct halite_transfer *transfer, const char *label,
                             struct halite_error *err);

#endif
