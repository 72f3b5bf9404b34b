/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The file that a save or checkpoint is about to write. */
#ifndef HALITE_OPS_CHECKPOINT_DESTINATION_H
#define HALITE_OPS_CHECKPOINT_DESTINATION_H

#include "halite/virt/connection.h"

/*
 * Returns its absolute path, with links resolved. Fails if it would replace a file unasked, or
 * anything that the domain uses, or if it would not be a regular file.
 */
char *destination_check(virDomain *domain, const char *path, bool force, struct halite_error *err);

#endif
