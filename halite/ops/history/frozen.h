/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Protects a checkpoint's frozen disks. Marks let Halite's QEMU refuse what virsh would do to them
 * later, and digests show a change. The checkpoint stands without either, so none of this fails.
 */
#ifndef HALITE_OPS_HISTORY_FROZEN_H
#define HALITE_OPS_HISTORY_FROZEN_H

#include "halite/ops/history/history.h"

/* For a checkpoint that has been written to the file at `path`. */
void frozen_mark_for_file(const struct history *h, const struct halite_checkpoint *checkpoint,
                          const char *path);

/* For one that the catalogue has just recorded. */
void frozen_mark_for_catalogue(const struct history *h, const struct halite_checkpoint *checkpoint);

/* After either: notes that the domain has continued on the live overlays of its disks. */
void frozen_mark_branch(const struct history *h, const struct halite_checkpoint *checkpoint);

/* Fails if the domain is shut off, and last ran on other disks than its definition has. */
bool frozen_check_branch(const struct history *h, struct halite_error *err);

/* The first time, this reads whole disks. So it comes last. */
void history_add_digests(const struct history *h, struct halite_checkpoint *checkpoint);

#endif
