/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Known damage. Checkpoints share files, with each other and with those of clones, so damage that
 * is found in one marks all that share a file with it as suspect. Such a checkpoint is read whole
 * before anything restores it or builds on it, and keeps the mark until that finds it intact.
 *
 * The mark is an empty file in the checkpoint's directory, so it outlasts any merge or copy of the
 * damaged file, goes with the checkpoint, and needs no lock.
 */
#ifndef HALITE_CATALOGUE_SUSPECTS_H
#define HALITE_CATALOGUE_SUSPECTS_H

#include "halite/catalogue/catalogue.h"

/*
 * These mark checkpoints in every catalogue under the same root, or warn that they cannot. A NULL
 * `disk` is the memory.
 */
void halite_suspects_add(const struct halite_catalogue *catalogue,
                         const struct halite_checkpoint *damaged, const struct halite_disk *disk);
/* For whoever has only the path of a damaged image. It does nothing outside a catalogue. */
void halite_suspects_add_image(const char *path);

bool halite_suspects_have(const struct halite_catalogue *catalogue,
                          const struct halite_checkpoint *checkpoint,
                          const struct halite_disk *disk);
bool halite_suspects_have_any(const struct halite_catalogue *catalogue,
                              const struct halite_checkpoint *checkpoint);
void halite_suspects_remove(const struct halite_catalogue *catalogue,
                            const struct halite_checkpoint *checkpoint,
                            const struct halite_disk *disk);

/* The name of a file about one disk, for a checkpoint's directory. */
char *halite_disk_file_name(const char *kind, const struct halite_disk *disk);

#endif
