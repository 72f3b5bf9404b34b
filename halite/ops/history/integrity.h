/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Checks the data of a checkpoint in the catalogue, and records there what that finds. */
#ifndef HALITE_OPS_HISTORY_INTEGRITY_H
#define HALITE_OPS_HISTORY_INTEGRITY_H

#include "halite/catalogue/catalogue.h"
#include "halite/ops/history/disk-data.h"

/* Before a guest is given it: its disks, and its memory if that is suspect. */
bool integrity_check(const struct halite_catalogue *catalogue,
                     const struct halite_checkpoint *checkpoint, enum disk_check how,
                     struct halite_error *err);

/* Whether all the files are there that a restore needs. It reads none of their data. */
bool integrity_check_presence(virConnect *connection, const struct halite_catalogue *catalogue,
                              const struct halite_checkpoint *checkpoint, struct halite_error *err);

/* As disk_data_check(). */
bool integrity_check_disk(const struct halite_catalogue *catalogue,
                          const struct halite_checkpoint *checkpoint,
                          const struct halite_disk *disk, enum disk_check how,
                          struct halite_error *err);

/* Gives a turn to the disk, of those that a restore does not read whole, that has waited longest.
 */
void integrity_scrub_oldest(const struct halite_catalogue *catalogue,
                            const struct halite_checkpoint *except);

struct disk_memo integrity_recall(const struct halite_catalogue *catalogue,
                                  const struct halite_checkpoint *checkpoint,
                                  const struct halite_disk *disk);
/* What cannot be recorded gets a warning. A suspect makes suspects of all that share its layers. */
void integrity_record(const struct halite_catalogue *catalogue,
                      const struct halite_checkpoint *checkpoint, const struct halite_disk *disk,
                      const struct disk_memo *memo);

#endif
