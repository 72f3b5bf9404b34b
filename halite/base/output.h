/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Output files that appear whole or not at all. */
#ifndef HALITE_OUTPUT_H
#define HALITE_OUTPUT_H

#include <stddef.h>

#include "halite/base/error.h"

/*
 * A file, mode 0600, that takes the place of `path` only when committed. Where the file system
 * allows, it has no name until then, so that even a killed process leaves nothing behind. A path
 * that names a FIFO or a device is written directly.
 */
struct halite_output;
struct halite_output *halite_output_open(const char *path, struct halite_error *err);
/* The same in a directory that others may write to: a link there is replaced, not followed. */
struct halite_output *halite_output_open_at(int directory_fd, const char *name,
                                            struct halite_error *err);
int halite_output_fd(const struct halite_output *output);
/* Syncs the file, renames it and syncs its directory. */
bool halite_output_commit(struct halite_output *output, struct halite_error *err);
void halite_output_free(struct halite_output *output);
DEFINE_AUTO(halite_output)

/* All of that, for contents that are at hand. */
bool halite_output_store(const char *path, const void *bytes, size_t length,
                         struct halite_error *err);

#endif
