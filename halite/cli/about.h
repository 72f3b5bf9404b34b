/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What `halite inspect` says of an image's domain and, for a checkpoint, its place and its disks.
 */
#ifndef HALITE_CLI_ABOUT_H
#define HALITE_CLI_ABOUT_H

#include "halite/ops/transfer/operand.h"

/* An object with "domain", "uuid" and "checkpoint". */
json_object *about_operand(const struct operand *operand);
void about_print_text(json_object *about);

#endif
