/*
 * What is behind a RAM block, and who else can reach it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_BACKING_H
#define QEMU_MIGRATION_HALITE_BACKING_H

#include <halite/host/ram.h>

struct halite_mapping qemu_halite_backing_describe(RAMBlock *rb);

/* Whether @rb, by itself, can be saved and restored lazily. */
bool qemu_halite_backing_can_be_lazy(RAMBlock *rb, Error **errp);

#endif
