/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Starts new domains from a checkpoint. These return what halite-clone(1) describes. */
#ifndef HALITE_OPS_CLONE_CLONE_H
#define HALITE_OPS_CLONE_CLONE_H

#include "halite/ops/clone/template.h"

/*
 * `source` is as for template_open(), and `names` end with NULL. With a `count`, the clones are
 * numbered after the one name, or else the template's. Some may be among the result's "failed".
 */
json_object *clone_create(const char *source, char **names, unsigned count,
                          const struct clone_options *options, struct halite_error *err);

/* For when a guest has not started on memory in a bucket: only QEMU knows all that can be why. */
bool clone_tries_pulled(struct clone_options *options, const char *failure);

/* Resumes clones that were left paused, and gives each guest its own identity. */
json_object *clone_resume(char **names, const struct clone_options *options,
                          struct halite_error *err);

/* Whether a new domain, and its files, can be called this. */
bool clone_check_name(const char *name, struct halite_error *err);

#endif
