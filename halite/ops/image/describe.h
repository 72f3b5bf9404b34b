/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What is known of an image's domain and, for a checkpoint, of its parent and its disks. */
#ifndef HALITE_OPS_IMAGE_DESCRIBE_H
#define HALITE_OPS_IMAGE_DESCRIBE_H

#include "halite/ops/transfer/operand.h"

/* An object with "domain", "uuid" and "checkpoint". */
json_object *operand_describe(const struct operand *operand);

#endif
