/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Marks a checkpoint's disks, so that Halite's QEMU can refuse what virsh would do to them later.
 * The checkpoint stands without its marks, so none of this fails.
 */
#ifndef HALITE_OPS_HISTORY_MARKING_H
#define HALITE_OPS_HISTORY_MARKING_H

#include "halite/ops/history/history.h"

/* For the checkpoint file at `path`, with the struct halite_disk that were frozen for it. */
void marking_add_for_file(const char *path, const GPtrArray *disks);

/* For a checkpoint that the catalogue has just recorded. */
void marking_add_for_entry(const struct history *h, const struct halite_checkpoint *entry);

/* After either: the domain has gone on in the live overlays of these struct halite_disk. */
void marking_follow(const GPtrArray *disks, const char *uuid);

/* Fails if the domain is shut off, and last ran on other disks than its definition has. */
bool marking_check_branch(const struct history *h, struct halite_error *err);

#endif
