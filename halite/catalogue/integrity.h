/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Checks the data of a checkpoint in the catalogue, and records there what that finds. */
#ifndef HALITE_CATALOGUE_INTEGRITY_H
#define HALITE_CATALOGUE_INTEGRITY_H

#include "halite/catalogue/catalogue.h"
#include "halite/disk/check.h"

/* progress_step(), as the progress of a struct halite_verify_observer. */
bool show_verifying(void *opaque, uint64_t done_bytes, uint64_t total_bytes);

/* Before a guest is given it: its disks, and its memory if that is suspect. */
bool integrity_check(const struct halite_catalogue *catalogue,
                     const struct halite_checkpoint *checkpoint, enum disk_check how,
                     struct halite_error *err);

/* As disk_data_check(). For a checkpoint file, `catalogue` is NULL. */
bool integrity_check_disk(const struct halite_catalogue *catalogue,
                          const struct halite_checkpoint *checkpoint,
                          const struct halite_disk *disk, enum disk_check how,
                          struct halite_error *err);
/* That for each disk. It says that it cannot tell only if none is known to have changed. */
bool integrity_check_disks(const struct halite_catalogue *catalogue,
                           const struct halite_checkpoint *checkpoint, enum disk_check how,
                           struct halite_error *err);

/* Gives a disk of a new checkpoint its digest, as disk_data_digest() does. */
bool integrity_add_digest(const struct halite_catalogue *catalogue,
                          const struct halite_checkpoint *checkpoint, struct halite_disk *disk,
                          struct halite_error *err);

/* Scrubs the next parts of the disk that has waited longest, unless a restore reads that whole. */
void integrity_scrub_oldest(const struct halite_catalogue *catalogue,
                            const struct halite_checkpoint *except);

/* What cannot be recorded gets a warning. If it is suspect, so are all that share its layers. */
void integrity_record(const struct halite_catalogue *catalogue,
                      const struct halite_checkpoint *checkpoint, const struct halite_disk *disk,
                      const struct disk_check_state *state);

#endif
