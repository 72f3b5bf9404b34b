/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The checkpoints that a remote has. Each is known by a full name, which is DOMAIN@NAME. */
#ifndef HALITE_REMOTE_REFERENCES_H
#define HALITE_REMOTE_REFERENCES_H

#include "halite/remote/locks.h"
#include "halite/remote/manifest.h"

#define HALITE_REFERENCES "checkpoints"

char *halite_manifest_full_name(const struct halite_manifest *manifest);

/* Sorted: those of a domain, or all if it is NULL. */
GPtrArray *halite_references_list(struct halite_transfer *transfer, const char *domain,
                                  struct halite_error *err);

/* The keys of what else is among them, as a Mac or a syncing program leaves. */
GPtrArray *halite_references_list_other_files(struct halite_transfer *transfer,
                                              struct halite_error *err);

/* Only the reference, by its full name or by its key. */
bool halite_reference_get(struct halite_transfer *transfer, const char *full_name,
                          struct halite_reference *reference, struct halite_error *err);
bool halite_reference_get_key(struct halite_transfer *transfer, const char *key,
                              struct halite_reference *reference, struct halite_error *err);
/* All zeros if the remote does not say. */
struct halite_stored halite_reference_stat(struct halite_transfer *transfer, const char *full_name);

/* Fails with os_errno ENOENT if there is no such checkpoint. */
struct halite_manifest *halite_reference_read(struct halite_transfer *transfer,
                                              const char *full_name, struct halite_error *err);

/* The manifests that can be read, oldest first. */
GPtrArray *halite_references_read(struct halite_transfer *transfer, const GPtrArray *names,
                                  bool notes_failures);

/* These two take the index's lock. Objects stay until a sweep. */
bool halite_reference_put(struct halite_transfer *transfer, const char *full_name,
                          const struct halite_object *manifest, struct halite_error *err);
bool halite_reference_remove(struct halite_transfer *transfer, const char *full_name,
                             struct halite_error *err);

#endif
